"""The entries about a fleet other than its decisions and its configuration."""
