"""Health checks, which decide when a replica is ejected and when it returns."""
