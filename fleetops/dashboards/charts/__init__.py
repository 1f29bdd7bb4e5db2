"""Builds, draws, downloads and publishes the charts of a time window."""
