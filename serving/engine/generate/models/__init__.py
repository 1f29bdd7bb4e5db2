"""The paths by which a step is computed, and the KV cache that they share."""
