"""Embedding and classifying: one pass over each text."""
