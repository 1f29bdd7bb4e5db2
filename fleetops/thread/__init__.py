"""The record as public pages, and the form that adds a decision to it."""
