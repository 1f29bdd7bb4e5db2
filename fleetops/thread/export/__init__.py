"""A static copy of the public record, which needs no program to serve it."""
