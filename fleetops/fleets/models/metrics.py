"""What the routers counted."""

from django.db import models

from fleetops.fleets.models.fleet import Fleet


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
    queue_s = models.FloatField(default=0)
    first_token_s = models.FloatField(default=0)
    latency_s = models.FloatField(default=0)
    refused = models.PositiveIntegerField(default=0)
    admitted = models.PositiveIntegerField(default=0)
    late = models.PositiveIntegerField(default=0)
    errors = models.JSONField(default=dict)
    faults = models.PositiveIntegerField(default=0)
    prompt_tokens = models.PositiveBigIntegerField(default=0)
    completion_tokens = models.PositiveBigIntegerField(default=0)
    by_replica = models.JSONField(
        default=dict, help_text="The same figures for each replica, less the zeros."
    )
    by_key = models.JSONField(default=dict)
    heard = models.BooleanField(default=True, help_text="A router was counting.")
    unplaced = models.IntegerField(default=0, help_text="Arrivals, less requests that got a slot.")
    ready_replica_s = models.FloatField(default=0)
    rolled_up = models.BooleanField(default=False)

    class Meta:
        indexes = [
            models.Index(fields=["fleet", "ended_at"], name="sample_by_time"),
            models.Index(fields=["id"], condition=models.Q(rolled_up=False), name="new_samples"),
        ]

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


class Rollup(models.Model):
    """The samples that ended in one step of time, summed. docs/reference/dashboards.md has the steps."""

    fleet = models.ForeignKey(Fleet, models.PROTECT, related_name="rollups", db_index=False)
    step_s = models.PositiveIntegerField()
    start = models.BigIntegerField(help_text="Unix time.")
    total = models.BinaryField(help_text="A rollups.Slice, in MessagePack.")
    by_key = models.BinaryField(help_text="A meter.Use for each key, in MessagePack.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["fleet", "step_s", "start"], name="one_rollup")]

    def __str__(self) -> str:
        return f"{self.fleet}, {self.step_s} s from {self.start}"


class UnroutedRollup(models.Model):
    """The requests of one step of time that were refused before a fleet was known for them."""

    step_s = models.PositiveIntegerField()
    start = models.BigIntegerField(help_text="Unix time.")
    by_key = models.BinaryField(help_text="A meter.Use for each key, in MessagePack.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["step_s", "start"], name="one_unrouted_rollup")]

    def __str__(self) -> str:
        return f"{self.step_s} s from {self.start}"


class ReadingOffset(models.Model):
    """The last reading of a router that is stored, so that one which is delivered again counts once."""

    router_id = models.CharField(primary_key=True, max_length=16)
    number = models.PositiveBigIntegerField()
    stored_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"{self.router_id} up to {self.number}"
