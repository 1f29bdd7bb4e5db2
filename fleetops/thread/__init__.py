"""The record as pages, feeds, JSON and an export, and the forms that add to it."""
