"""Recommends a size for some traffic. Only `fleet_inputs` and `runs` need a site."""
