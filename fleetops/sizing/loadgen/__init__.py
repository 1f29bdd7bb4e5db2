"""Putting load on a server: to measure one replica, or to replay a trace."""
