"""Checks each decision against what happened in the cycle after it."""
