"""How the router reads the requests and answers of each family of endpoints. `base` has the interfaces."""
