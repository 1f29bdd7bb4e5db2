"""Stores the routers' counters, rolls them up, and expires them."""
