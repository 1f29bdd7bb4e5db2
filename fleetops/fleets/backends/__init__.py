"""One module for each kind of fleet."""
