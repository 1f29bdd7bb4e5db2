"""Causal models: requests join a running batch, and get a token at each step."""
