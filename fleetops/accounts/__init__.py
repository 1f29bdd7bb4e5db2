"""The pages on which admins manage users and grants, and people their own password and keys."""
