"""The routers that are compared, and how each is set up."""
