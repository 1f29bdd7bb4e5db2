"""The ways in which a replica runs on a node."""
