"""The table that stops a resubmitted form from creating a second secret."""

from django.db import models
from django.utils import timezone


class Submission(models.Model):
    """One submission of a form that created a password or an API key. Backups leave it out."""

    id = models.CharField(primary_key=True, max_length=64, help_text="A keyed hash of the request.")
    at = models.DateTimeField(default=timezone.now, db_index=True)
    answer = models.TextField(blank=True, help_text="Encrypted, with a key that only the request gives.")

    def __str__(self) -> str:
        return self.id
