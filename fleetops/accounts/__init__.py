"""The pages where admins manage users and grants, and users manage their own password and keys."""
