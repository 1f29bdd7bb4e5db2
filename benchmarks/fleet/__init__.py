"""Benchmarks of cold starts, autoscaling, a lost node, and the controller's cost."""
