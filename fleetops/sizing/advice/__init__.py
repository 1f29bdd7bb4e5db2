"""From traffic to a recommended size. Nothing here needs a site."""
