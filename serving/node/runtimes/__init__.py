"""The ways in which a node runs a replica. `base` has the interface, and `registry` lists them."""
