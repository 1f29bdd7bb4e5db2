"""Traffic in; shapes, advice and outcomes out."""
