"""Generates load on a server, to profile one replica or to replay a trace."""
