"""The workloads. Each one's measurements make a table."""
