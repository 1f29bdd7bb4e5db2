"""The pages for a person's own account, and the admins' pages for users and groups."""
