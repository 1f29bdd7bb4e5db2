"""The guided tour that `fleetops demo` runs on a temporary site."""
