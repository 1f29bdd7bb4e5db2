"""The node agent, which starts, health-checks and stops the replicas of one host."""
