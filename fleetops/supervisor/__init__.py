"""`fleetops up`: a whole site on one host."""
