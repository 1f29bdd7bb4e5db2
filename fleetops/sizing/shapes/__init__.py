"""Computes and publishes each cycle's utilization shape."""
