import re
import secrets
from collections.abc import Mapping
from typing import Any

from django.db import models
from django.utils import timezone

from fleetops.access.models import User
from fleetops.record import log
from fleetops.record.figures import Level
from fleetops.record.models import Entry, Kind
from fleetops.record.reading import Reader
from serving.orders import State, Task
from serving.router.rotation import Policy, Rules

# The node that `up` runs.
LOCAL_NODE = "local"
DEFAULT_SLOTS = 8
# The built-in engine batches short work, which needs many requests in hand.
ENCODING_SLOTS = 64
DEFAULT_RULES = Rules()
DAY_S = 86400
NAME_PATTERN = "[A-Za-z0-9][A-Za-z0-9._:-]{0,63}"


def new_fleet_id() -> str:
    return secrets.token_hex(16)


def new_replica_id() -> str:
    return secrets.token_hex(6)


class FleetQuerySet(models.QuerySet["Fleet"]):
    def live(self) -> "FleetQuerySet":
        return self.filter(removed_at=None).order_by("name")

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
    """Has no size: that is whatever its latest decision says."""

    id = models.CharField(primary_key=True, max_length=32, default=new_fleet_id)
    name = models.CharField(max_length=64)
    slots = models.PositiveIntegerField(default=DEFAULT_SLOTS)
    # A fleet has either a model for the built-in engine, or the URLs of servers that run elsewhere.
    model = models.TextField(blank=True)
    revision = models.TextField(blank=True)
    trust_remote_code = models.BooleanField(default=False)
    kv_cache_bytes = models.PositiveBigIntegerField(default=0, help_text="0 leaves it to the engine.")
    urls = models.JSONField(default=list, blank=True)
    upstream_model = models.TextField(blank=True)
    upstream_keys = models.JSONField(default=dict, blank=True, help_text="By URL. Never shown or published.")
    task = models.CharField(max_length=16, default=Task.GENERATE.value)
    model_name = models.TextField(blank=True, help_text="What servers that run elsewhere are said to serve.")
    device = models.TextField(blank=True)
    gpus = models.PositiveIntegerField(null=True, blank=True, help_text="For each replica; empty if unknown.")
    contact = models.TextField(blank=True)
    level = models.CharField(max_length=16, choices=Level, default=Level.LESSONS)
    own_key_required = models.BooleanField(default=False)
    policy = models.CharField(max_length=32, default=Policy.LEAST_LOAD.value)
    queue_limit = models.PositiveIntegerField(default=DEFAULT_RULES.queue_limit)
    max_wait_s = models.FloatField(default=DEFAULT_RULES.max_wait_s)
    stall_s = models.FloatField(default=DEFAULT_RULES.stall_s)
    timeout_s = models.FloatField(default=DEFAULT_RULES.timeout_s)
    cycle_s = models.FloatField(default=DAY_S)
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

    def decision_in_force(self) -> "Decision":
        return self.decisions.latest("entry_id")


class Decision(models.Model):
    """The size that an entry decided, kept apart so that it stays in force whatever happens to the body."""

    entry = models.OneToOneField(Entry, models.PROTECT, primary_key=True)
    fleet = models.ForeignKey(Fleet, models.PROTECT, related_name="decisions", db_index=False)
    floor = models.PositiveIntegerField()
    ceiling = models.PositiveIntegerField()

    class Meta:
        indexes = [models.Index(fields=["fleet", "entry"], name="decision_by_fleet")]

    def __str__(self) -> str:
        return f"decision {self.entry_id}"

    @property
    def size(self) -> dict[str, int]:
        return {"floor": self.floor, "ceiling": self.ceiling}


class ReplicaQuerySet(models.QuerySet["Replica"]):
    def live(self) -> "ReplicaQuerySet":
        return self.filter(stopped_at=None).order_by("ordered_at", "id")


class Replica(models.Model):
    id = models.CharField(primary_key=True, max_length=16, default=new_replica_id)
    fleet = models.ForeignKey(Fleet, models.PROTECT, related_name="replicas")
    node = models.CharField(max_length=255, default=LOCAL_NODE)
    state = models.CharField(
        max_length=16, choices=[(state.value, state.value) for state in State], default=State.STARTING.value
    )
    reason = models.TextField(blank=True)
    slots = models.PositiveIntegerField(default=DEFAULT_SLOTS)
    kv_cache_bytes = models.PositiveBigIntegerField(default=0)
    url = models.TextField(blank=True)
    pid = models.PositiveIntegerField(null=True, blank=True)
    served_model = models.TextField(blank=True)
    device = models.TextField(blank=True)
    engine = models.TextField(blank=True, help_text="How the built-in engine says that it runs the model.")
    cold_start_s = models.FloatField(null=True, blank=True)
    # True if it stopped without having been told to.
    failed = models.BooleanField(default=False)
    ordered_at = models.DateTimeField(default=timezone.now)
    # Its latest spell in rotation.
    ready_at = models.DateTimeField(null=True, blank=True)
    left_at = models.DateTimeField(null=True, blank=True)
    stopped_at = models.DateTimeField(null=True, blank=True, db_index=True)

    objects = ReplicaQuerySet.as_manager()

    def __str__(self) -> str:
        return self.id

    def move_to(self, state: State, reason: str = "") -> None:
        now = timezone.now()
        if state == State.READY and self.state != State.READY:
            self.ready_at, self.left_at = now, None
        elif state != State.READY and self.state == State.READY:
            self.left_at = now
        if state == State.STOPPED:
            self.stopped_at = now
        self.state, self.reason = state.value, reason
        self.save()


class Ejection(models.Model):
    fleet = models.ForeignKey(Fleet, models.PROTECT, related_name="ejections")
    replica = models.ForeignKey(Replica, models.CASCADE, related_name="ejections")
    at = models.DateTimeField()
    reason = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["replica", "at"], name="one_ejection")]

    def __str__(self) -> str:
        return f"{self.replica_id} at {self.at}"


class Sample(models.Model):
    """A few seconds of a fleet's work, with the fields of a Tally. Where there is none, nothing is known."""

    fleet = models.ForeignKey(Fleet, models.PROTECT, related_name="samples")
    started_at = models.DateTimeField()
    ended_at = models.DateTimeField()
    busy_slot_s = models.FloatField()
    ready_slot_s = models.FloatField()
    queue_times = models.JSONField(
        help_text="Requests by the upper bound of their queue time, in milliseconds."
    )
    first_tokens = models.JSONField(default=dict)
    latencies = models.JSONField(default=dict)
    refused = models.PositiveIntegerField(default=0)
    errors = models.JSONField(default=dict)
    faults = models.PositiveIntegerField(default=0)
    prompt_tokens = models.PositiveBigIntegerField(default=0)
    completion_tokens = models.PositiveBigIntegerField(default=0)
    by_replica = models.JSONField(
        default=dict, help_text="The same figures for each replica, less the zeros."
    )

    class Meta:
        indexes = [models.Index(fields=["fleet", "ended_at"], name="sample_by_time")]

    def __str__(self) -> str:
        return f"{self.fleet} until {self.ended_at}"


class Traffic(models.Model):
    """Ten minutes of a fleet's arrivals, as a packed traffic.Block."""

    fleet = models.ForeignKey(Fleet, models.PROTECT, related_name="traffic", db_index=False)
    started_at = models.DateTimeField()
    packed = models.BinaryField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["fleet", "started_at"], name="one_block")]

    def __str__(self) -> str:
        return f"{self.fleet} from {self.started_at}"
