"""The clients that send the requests and check the answers."""
