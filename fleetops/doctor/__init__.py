"""`fleetops doctor`: finds faults in a site or its host, and gives remedies. It changes nothing."""
