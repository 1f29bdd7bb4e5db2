import json
from functools import cached_property
from typing import Any, NoReturn

from django.db import models


class Kind(models.TextChoices):
    KEY = "key"
    CONFIGURATION = "configuration"
    DECISION = "decision"
    COLD_START = "cold-start"


class Entry(models.Model):
    """The signed bytes of an envelope. The other columns repeat parts of them, for look-ups."""

    seq = models.PositiveBigIntegerField(primary_key=True)
    kind = models.CharField(max_length=32)
    time = models.DateTimeField()
    envelope = models.BinaryField()
    signature = models.BinaryField()
    digest = models.CharField(max_length=64, unique=True)

    class Meta:
        verbose_name_plural = "entries"

    def __str__(self) -> str:
        return f"entry {self.seq}"

    def save(self, **options: Any) -> None:
        # Always an insert, so that a second entry with the same seq fails instead of replacing the first.
        options["force_insert"] = True
        super().save(**options)

    def delete(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("The record is append-only.")

    @property
    def stem(self) -> str:
        return f"{self.seq:06d}"

    @cached_property
    def content(self) -> dict[str, Any]:
        parsed: dict[str, Any] = json.loads(bytes(self.body.content))
        return parsed


class Body(models.Model):
    """A table of its own, because the format lets a body be deleted, and never an envelope."""

    entry = models.OneToOneField(Entry, models.PROTECT, primary_key=True)
    content = models.BinaryField()
    fleet_id = models.CharField(max_length=32, blank=True, db_index=True)

    def __str__(self) -> str:
        return f"body of entry {self.entry_id}"
