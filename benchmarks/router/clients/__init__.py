"""What sends the requests, and checks the answers."""
