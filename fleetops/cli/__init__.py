"""The commands. Each parses its flags and calls what the pages call."""
