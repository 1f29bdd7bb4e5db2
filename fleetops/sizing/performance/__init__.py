"""The model of one replica's speed, and the ways to fit it."""
