"""Fleets, their decisions, replicas and samples, and the loop that reconciles them."""
