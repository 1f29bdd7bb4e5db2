"""The record's tables. The signed bytes are authoritative; other columns copy parts of them for queries."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NoReturn

from django.db import models

from fleetops.record.format import SITE


class Kind(models.TextChoices):
    DECISION = "decision"
    CANCELLATION = "cancellation"
    CONFIGURATION = "configuration"
    SHAPE = "shape"
    COLD_START = "cold-start"
    OUTCOME = "outcome"
    LESSON = "lesson"
    REPLY = "reply"
    CORRECTION = "correction"
    KEY = "key"
    REDACTION = "redaction"
    RELEASE = "release"
    RESTORE = "restore"


# The site writes these periodically, so there can be any number of them.
ROUTINE_KINDS = (Kind.SHAPE, Kind.COLD_START)


def is_routine(kind: str, body: Mapping[str, Any]) -> bool:
    """Whether lists collapse an entry. With an empty body only the kind counts, which reveals no verdict."""
    if kind == Kind.OUTCOME and body:
        return bool(body["author"]["type"] == SITE and body["verdict"] == "unclear")
    return kind in ROUTINE_KINDS


class Relation(models.TextChoices):
    """How one entry refers to another. Each value is the name of a field in the body."""

    REPLACES = "replaces"
    CITES = "cites"
    CORRECTS = "corrects"
    CHECKS = "checks"
    REPLIES_TO = "replies_to"
    REDACTS = "redacts"
    RELEASES = "releases"
    SUPERSEDES = "supersedes"
    CANCELS = "cancels"


class Entry(models.Model):
    """An entry's signed envelope. The database refuses to change or delete one: see triggers.py."""

    seq = models.PositiveBigIntegerField(primary_key=True)
    time = models.DateTimeField()
    envelope = models.BinaryField()
    signature = models.BinaryField()
    digest = models.CharField(max_length=64, unique=True)
    # Unique, so that no body is logged twice, by a double click or by a replay.
    body_digest = models.CharField(max_length=64, unique=True)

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

    @cached_property
    def content(self) -> dict[str, Any]:
        """The parsed body, even if withheld; empty if redacted. To show an entry, use a Reader instead."""
        parsed: dict[str, Any] = json.loads(bytes(self.body.content) or b"{}")
        return parsed


class Body(models.Model):
    """The mutable part of an entry: a release makes it public, and a redaction empties it."""

    entry = models.OneToOneField(Entry, models.PROTECT, primary_key=True)
    content = models.BinaryField()
    author_signature = models.BinaryField()
    signer = models.CharField(max_length=64, blank=True, help_text="The fingerprint of the author's key.")
    public = models.BooleanField()
    redacted_by = models.ForeignKey(Entry, models.PROTECT, null=True, related_name="+")
    kind = models.CharField(max_length=32)
    routine = models.BooleanField()
    fleet_id = models.CharField(max_length=32, blank=True)
    fleet_name = models.CharField(max_length=64, blank=True)
    author = models.CharField(max_length=64, blank=True)
    words = models.TextField(blank=True, help_text="What a search looks through.")

    class Meta:
        # Every list scans one of these backwards, so its cost does not grow with the record.
        indexes = [
            models.Index(fields=["entry"], condition=models.Q(routine=False), name="body_written"),
            models.Index(fields=["entry"], condition=models.Q(routine=True), name="body_routine"),
            models.Index(
                fields=["fleet_name", "entry"],
                condition=models.Q(routine=False),
                name="body_written_by_fleet",
            ),
            models.Index(fields=["fleet_name", "entry"], name="body_by_fleet"),
            models.Index(fields=["fleet_name"], condition=models.Q(public=True), name="body_public_by_fleet"),
            models.Index(fields=["fleet_id", "kind"], name="body_by_fleet_and_kind"),
            models.Index(fields=["kind", "entry"], name="body_by_kind"),
            models.Index(fields=["author", "entry"], name="body_by_author"),
        ]

    def __str__(self) -> str:
        return f"body of entry {self.entry_id}"


class Link(models.Model):
    source = models.ForeignKey(Body, models.PROTECT, related_name="links")
    target = models.ForeignKey(Body, models.PROTECT, related_name="backlinks", db_index=False)
    relation = models.CharField(max_length=16, choices=Relation)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["target", "relation", "source"], name="one_link")]

    def __str__(self) -> str:
        return f"{self.source_id} {self.relation} {self.target_id}"


class Signer(models.Model):
    """A public key that a key entry added. A key can be added only once, so a retired key stays retired."""

    fingerprint = models.CharField(primary_key=True, max_length=64)
    principal = models.CharField(max_length=64, db_index=True)
    public_key = models.TextField()
    added = models.ForeignKey(Entry, models.PROTECT, related_name="+")
    retired = models.ForeignKey(Entry, models.PROTECT, null=True, related_name="+")

    def __str__(self) -> str:
        return self.fingerprint
