"""Benchmarks of the simulator, the scaling rule and advice."""
