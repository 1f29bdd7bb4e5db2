"""The routing middleware, and the slot ledger that it keeps in Redis."""
