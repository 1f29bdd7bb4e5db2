"""Admission control: key limits, the fleet's queue, and the assignment of slots."""
