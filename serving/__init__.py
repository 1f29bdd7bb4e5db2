"""What runs for each request and each replica. Imports no Django."""
