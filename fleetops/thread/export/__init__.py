"""Exports the public record as a static site."""
