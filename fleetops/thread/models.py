"""The state of the search index."""

from django.db import models


class SearchIndex(models.Model):
    """A single row: how far `Body.words` is filled in, and by which edition. Backups leave it out."""

    edition = models.CharField(max_length=64)
    last_seq = models.PositiveBigIntegerField()

    def __str__(self) -> str:
        return f"the search index, up to entry {self.last_seq}"
