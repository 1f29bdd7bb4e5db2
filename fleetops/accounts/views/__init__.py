"""The views for a user's own account, and the admins' views for users and groups."""
