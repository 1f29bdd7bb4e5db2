"""The HTTP API under /v1: its endpoints, and how their requests and answers are read and written."""
