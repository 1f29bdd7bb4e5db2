"""Counts requests, and sends the counters to the controller through Redis."""
