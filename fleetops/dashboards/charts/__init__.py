"""From a stretch of time to charts of it, their downloads and their lessons."""
