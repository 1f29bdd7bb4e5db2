"""Helpers for files, logs, processes and memory."""
