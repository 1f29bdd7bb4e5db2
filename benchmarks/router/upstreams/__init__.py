"""The servers behind the router, which stand in for a model."""
