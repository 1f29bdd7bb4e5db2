"""The database as a whole: its schema version, its errors, backups and restores."""
