"""One reader for each engine that reports its own load."""
