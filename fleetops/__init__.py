"""The Django project: who may do what, the record, the fleets, and their pages."""
