"""Embedding and classification models, which need one forward pass for each text."""
