"""Cold starts, autoscaling, a lost node, and the cost of the control loop."""
