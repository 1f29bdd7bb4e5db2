"""Simulates a fleet under the real scaling rule. Nothing here needs a site."""
