"""Polls an observed fleet's traffic from Prometheus."""
