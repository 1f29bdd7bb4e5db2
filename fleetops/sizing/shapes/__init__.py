"""Works out and publishes each cycle's utilization shape."""
