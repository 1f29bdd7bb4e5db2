"""What a site stores, as a whole: the database's version, backups and restores."""
