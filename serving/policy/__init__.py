"""How many replicas a fleet needs, and where they go. No I/O."""
