"""Learns how much each replica can take: from its engine's metrics, or else from its timings."""
