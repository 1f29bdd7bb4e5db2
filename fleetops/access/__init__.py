"""Authentication and permissions: users, groups, grants, API keys and the audit log."""
