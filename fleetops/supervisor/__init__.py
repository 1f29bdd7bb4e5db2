"""The commands that run until they are stopped: `up`, and its parts `web`, `control` and `node`."""
