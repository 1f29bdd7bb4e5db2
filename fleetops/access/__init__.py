"""Identities, keys and scoped grants."""
