"""A fleet and its configuration."""

import copy
import re
import secrets
from collections.abc import Mapping
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.db import models
from django.utils import timezone

from fleetops.access.models import User
from fleetops.access.permissions import FleetScope
from fleetops.fleets.timeline import Timeline
from fleetops.record import log
from fleetops.record.figures import Level
from fleetops.record.models import Entry, Kind
from fleetops.record.visibility import Reader
from serving.protocol.messages import START_TIMEOUT_S, Task
from serving.protocol.routing_table import RoutingConfig, RoutingPolicy

if TYPE_CHECKING:
    from fleetops.fleets.models.decision import Decision

DEFAULT_SLOTS = 8
# The built-in engine batches short work, which needs many requests in hand.
ENCODING_SLOTS = 64
DEFAULT_RULES = RoutingConfig()
DAY_S = 86400
NAME_PATTERN = "[A-Za-z0-9][A-Za-z0-9._:-]{0,63}"
# What an update that fails is put back to.
UPDATED_FIELDS = (
    *("model", "revision", "model_stamp", "trust_remote_code", "weight_bytes", "slot_bytes"),
    *("command", "urls", "upstream_keys", "upstream_model", "model_name"),
    *("slots", "kv_cache_bytes", "memory_bytes", "gpus", "device"),
)


class Roll(StrEnum):
    NEW_FIRST = "new-first"
    # Only where no new replica fits beside the old.
    OLD_FIRST = "old-first"


class Alert(StrEnum):
    CEILING = "ceiling"
    NO_ROOM = "no_room"
    CANNOT_START = "cannot_start"
    UPDATE_UNDONE = "update_undone"
    CANNOT_POLL = "cannot_poll"
    SIZE_DIFFERS = "size_differs"
    STEP_FAILED = "step_failed"
    CANNOT_PUBLISH = "cannot_publish"


def new_fleet_id() -> str:
    return secrets.token_hex(16)


class FleetQuerySet(models.QuerySet["Fleet"]):
    def live(self) -> "FleetQuerySet":
        return self.filter(removed_at=None).order_by("name")

    def within(self, held: FleetScope) -> "FleetQuerySet":
        return self if held.everywhere else self.filter(id__in=held.fleet_ids)

    def names(self) -> dict[str, str]:
        return dict(self.values_list("id", "name"))

    def last_named(self, name: str) -> "Fleet | None":
        """The live one, or else the one removed last."""
        bearers = self.filter(name=name) if re.fullmatch(NAME_PATTERN, name) else self.none()
        return bearers.order_by(models.F("removed_at").desc(nulls_first=True)).first()

    def known_to(self, reader: Reader) -> "FleetQuerySet":
        """Even the name of a private fleet is for those who hold a grant on it."""
        if reader.held.everywhere:
            return self
        return self.filter(~models.Q(level=Level.PRIVATE) | models.Q(id__in=reader.held.fleet_ids))


class Fleet(models.Model):
    """Has no size: that is whatever the decision in force says."""

    id = models.CharField(primary_key=True, max_length=32, default=new_fleet_id)
    name = models.CharField(max_length=64)
    slots = models.PositiveIntegerField(default=DEFAULT_SLOTS)
    # A fleet has a model for the built-in engine, a command, or the URLs of servers that run elsewhere.
    model = models.TextField(blank=True)
    revision = models.TextField(blank=True)
    model_stamp = models.TextField(blank=True, help_text="Of a folder's files.")
    weight_bytes = models.PositiveBigIntegerField(default=0)
    slot_bytes = models.PositiveBigIntegerField(
        default=0, help_text="The KV cache that is planned for a slot."
    )
    command = models.JSONField(default=list, blank=True, help_text="Its words. Never published.")
    memory_bytes = models.PositiveBigIntegerField(default=0, help_text="For each replica; 0 if not stated.")
    standby = models.BooleanField(default=True)
    start_timeout_s = models.FloatField(default=START_TIMEOUT_S)
    roll = models.CharField(max_length=16, default=Roll.NEW_FIRST.value)
    previous = models.JSONField(
        null=True, blank=True, help_text="Its fields before an update that is on trial."
    )
    updated_at = models.DateTimeField(default=timezone.now, help_text="When that trial began.")
    alerts = models.JSONField(default=dict, blank=True)
    published_starts = models.JSONField(default=dict, blank=True)
    trust_remote_code = models.BooleanField(default=False)
    kv_cache_bytes = models.PositiveBigIntegerField(default=0, help_text="0 leaves it to the engine.")
    urls = models.JSONField(default=list, blank=True)
    upstream_model = models.TextField(blank=True)
    upstream_keys = models.JSONField(default=dict, blank=True, help_text="By URL. Never shown or published.")
    replica_keys = models.JSONField(
        default=dict, blank=True, help_text="By replica, the upstream key of each server in use."
    )
    task = models.CharField(max_length=16, default=Task.GENERATE.value)
    model_name = models.TextField(blank=True, help_text="What servers that run elsewhere are said to serve.")
    device = models.TextField(blank=True)
    gpus = models.PositiveIntegerField(null=True, blank=True, help_text="For each replica; empty if unknown.")
    contact = models.TextField(blank=True)
    level = models.CharField(max_length=16, choices=Level, default=Level.LESSONS)
    own_key_required = models.BooleanField(default=False)
    policy = models.CharField(max_length=32, default=RoutingPolicy.LEAST_LOAD.value)
    queue_limit = models.PositiveIntegerField(default=DEFAULT_RULES.queue_limit)
    max_wait_s = models.FloatField(default=DEFAULT_RULES.max_wait_s)
    stall_s = models.FloatField(default=DEFAULT_RULES.stall_s)
    timeout_s = models.FloatField(default=DEFAULT_RULES.timeout_s)
    cycle_s = models.FloatField(default=DAY_S)
    time_zone = models.CharField(max_length=64, default="UTC", help_text="In which its cycles begin.")
    observed = models.BooleanField(default=False, help_text="Something else runs it, and routes to it.")
    configuration = models.ForeignKey(Entry, models.PROTECT, related_name="+")
    created_at = models.DateTimeField(default=timezone.now)
    removed_at = models.DateTimeField(null=True, blank=True)

    objects = FleetQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["name"], condition=models.Q(removed_at=None), name="one_live_name"
            )
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def reference(self) -> dict[str, str]:
        """How an entry's body names the fleet."""
        return {"id": self.id, "name": self.name}

    @property
    def dashboard_url(self) -> str:
        return f"{settings.PUBLIC_URL}/dashboard/{self.name}/"

    def draft(
        self,
        kind: Kind,
        details: Mapping[str, Any],
        *,
        author: User | None = None,
        text: str = "",
        salt: str = "",
    ) -> log.Draft:
        content = log.compose(kind, details, author=author, fleet=self.reference, text=text, salt=salt)
        return log.Draft(content, withheld=self.level == Level.PRIVATE)

    def timeline(self, since: datetime | None = None) -> Timeline:
        return self.decisions.timelines([self.id], since)[self.id]

    def decision_in_force(self) -> "Decision":
        return self.timeline().in_force

    def latest_decision(self) -> "Decision":
        """The one that the next replaces on the record, though its time may be over or yet to come."""
        return self.decisions.latest("entry_id")

    def as_before(self) -> "Fleet":
        before = copy.copy(self)
        vars(before).update(self.previous or {}, previous=None)
        return before

    def alert(self, kind: Alert, text: str) -> None:
        """An empty text ends it."""
        if self.alerts.get(kind, "") != text:
            with log.appending():
                self.refresh_from_db(fields=["alerts"])
                self.alerts = {name: said for name, said in (self.alerts | {kind: text}).items() if said}
                self.save(update_fields=["alerts"])
