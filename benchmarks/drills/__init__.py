"""Faults, and a long run, on a real site under load."""
