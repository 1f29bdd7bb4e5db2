"""`fleetops doctor`: what is wrong with a site or its host, and the remedy. It changes nothing."""
