from django.db import models
from django.utils import timezone


class Submission(models.Model):
    """A form that made a secret, kept so that sending it again makes no other. Backups leave it out."""

    id = models.CharField(primary_key=True, max_length=64, help_text="A keyed hash of the request.")
    at = models.DateTimeField(default=timezone.now, db_index=True)
    answer = models.TextField(blank=True, help_text="Encrypted, with a key that only the request gives.")

    def __str__(self) -> str:
        return self.id
