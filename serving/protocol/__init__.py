"""What the routers, the nodes and the controller tell each other, mostly through Redis."""
