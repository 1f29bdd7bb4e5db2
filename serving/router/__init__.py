"""The router: authenticates each request under /v1, queues it for a slot, and relays it to a replica."""
