"""The measurements. Each makes one table."""
