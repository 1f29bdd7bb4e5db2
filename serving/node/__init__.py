"""What a host runs to start, watch and stop its replicas."""
