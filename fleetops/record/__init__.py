"""The record: an append-only log of signed entries, who may read them, and their verification."""
