"""Text generation, with continuous batching: requests join a running batch, and get a token each step."""
