"""The append-only log and its signatures."""
