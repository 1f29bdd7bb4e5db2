"""Fault injection, and a soak test, on a real site under load."""
