from django.db import models
from django.utils import timezone

from fleetops.fleets.models import Decision, Fleet
from fleetops.fleets.proposals import Proposal
from fleetops.record.models import Entry


class Import(models.Model):
    """One run of `import`, or a stretch of the traffic that was stored before imports were listed."""

    fleet = models.ForeignKey(Fleet, models.PROTECT, related_name="imports", db_index=False)
    number = models.PositiveIntegerField(help_text="Numbered from 1 in each fleet.")
    author = models.TextField(blank=True)
    imported_at = models.DateTimeField(null=True, blank=True)
    files = models.JSONField(default=list, blank=True)
    began_at = models.DateTimeField()
    ended_at = models.DateTimeField()
    requests = models.FloatField()
    series = models.JSONField(default=list, blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["fleet", "number"], name="one_import")]

    def __str__(self) -> str:
        return f"import {self.number} of {self.fleet}"


class Withdrawal(models.Model):
    """Of an import, or of a part of its time. Never published."""

    source = models.ForeignKey(Import, models.PROTECT, related_name="withdrawals")
    author = models.TextField()
    withdrawn_at = models.DateTimeField(default=timezone.now)
    reason = models.TextField()
    began_at = models.DateTimeField()
    ended_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"a withdrawal of {self.source}"


class Layer(models.Model):
    """What one import or the polls stored in an hour. An `Hour` with layers is their overlay, by id."""

    fleet = models.ForeignKey(Fleet, models.PROTECT, related_name="layers", db_index=False)
    started_at = models.DateTimeField()
    source = models.ForeignKey(
        Import, models.PROTECT, null=True, related_name="layers", help_text="Empty for polled traffic."
    )
    packed = models.BinaryField()

    class Meta:
        indexes = [models.Index(fields=["fleet", "started_at"], name="layer_by_hour")]

    def __str__(self) -> str:
        return f"a layer of {self.fleet} from {self.started_at}"


class TrafficVersion(models.Model):
    """Counts the writes to a fleet's stored traffic, so that work done without a lock can be checked."""

    fleet = models.OneToOneField(Fleet, models.PROTECT, primary_key=True, related_name="+")
    number = models.PositiveBigIntegerField(default=0)

    def __str__(self) -> str:
        return f"version {self.number} of the traffic of {self.fleet}"


class UndatedImport(models.Model):
    """Where traffic without dates was put, so that importing it again puts it in the same place."""

    fleet = models.ForeignKey(Fleet, models.PROTECT, related_name="undated_imports")
    digest = models.CharField(max_length=64)
    started_at = models.DateTimeField()
    source = models.ForeignKey(Import, models.PROTECT, null=True, related_name="places")

    def __str__(self) -> str:
        return self.digest


class Prometheus(models.Model):
    """Never published."""

    fleet = models.OneToOneField(Fleet, models.PROTECT, primary_key=True, related_name="prometheus")
    url = models.TextField()
    selector = models.TextField(blank=True)
    queries = models.JSONField(default=dict, blank=True, help_text="PromQL that replaces vLLM's, by kind.")
    headers = models.JSONField(default=dict, blank=True, help_text="Its credentials. Never shown.")
    polled_until = models.DateTimeField()
    due_at = models.DateTimeField(default=timezone.now, help_text="When the next poll is due.")

    class Meta:
        verbose_name_plural = "Prometheus servers"

    def __str__(self) -> str:
        return f"the Prometheus of {self.fleet}"


class Profile(models.Model):
    fleet = models.OneToOneField(Fleet, models.PROTECT, primary_key=True, related_name="profile")
    configuration = models.ForeignKey(Entry, models.PROTECT, related_name="+")
    pace = models.JSONField()
    measured_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return f"the profile of {self.fleet}"


class Consultation(models.Model):
    """One run of advice on a fleet. An outcome replays later traffic through the model that it used."""

    fleet = models.ForeignKey(Fleet, models.PROTECT, related_name="consultations")
    question = models.JSONField()
    asked_at = models.DateTimeField(default=timezone.now)
    heard_at = models.DateTimeField(default=timezone.now, help_text="When its worker last showed progress.")
    progress = models.FloatField(default=0)
    advice = models.JSONField(null=True, blank=True)
    fault = models.TextField(blank=True)

    def __str__(self) -> str:
        return f"advice {self.id}"

    def predicts(self, proposal: Proposal) -> bool:
        """Whether one of its plans has the proposal's size, target and expected figures."""
        stated = proposal.stated()
        if not self.advice or round(self.advice["system"]["queue_target_s"], 3) != stated["queue_target_s"]:
            return False
        expected = stated["prediction"] or {}
        wanted = (*proposal.size.values(), expected.get("replicas"), expected.get("within_percent"))
        return any(
            (plan["floor"], plan["ceiling"], plan["mean_replicas"], plan["within_percent"]) == wanted
            for plan in self.advice["options"]
        )


class RevisionReason(models.IntegerChoices):
    """Why a published shape must be worked out again. Of several reasons, the highest is kept."""

    NONE = 0
    UPGRADE = 1
    BASELINE = 2
    POLL = 3
    IMPORT = 4
    WITHDRAWAL = 5


class Shape(models.Model):
    """A cycle whose shape has been published, with the latest entry that gives its figures."""

    fleet = models.ForeignKey(Fleet, models.PROTECT, related_name="shapes", db_index=False)
    began_at = models.DateTimeField()
    ended_at = models.DateTimeField()
    peak_rate = models.FloatField(help_text="Requests a second. Never published.")
    entry = models.OneToOneField(Entry, models.PROTECT, related_name="+")
    withdrawn = models.BooleanField(default=False, help_text="All of the cycle's traffic was withdrawn.")
    change = models.PositiveSmallIntegerField(choices=RevisionReason, default=RevisionReason.NONE)
    changed_at = models.DateTimeField(null=True, blank=True)
    baseline_began_at = models.DateTimeField(null=True, blank=True)
    baseline_ended_at = models.DateTimeField(null=True, blank=True)
    imported_digest = models.CharField(
        max_length=64, blank=True, help_text="A hash of the imported counts that it used, if any."
    )

    # The digest of a shape that may have used stored counts, where that was not noted.
    UNKNOWN = "unknown"

    class Meta:
        constraints = [models.UniqueConstraint(fields=["fleet", "began_at"], name="one_shape")]
        indexes = [models.Index(fields=["fleet"], condition=models.Q(change__gt=0), name="changed_shapes")]

    def __str__(self) -> str:
        return f"{self.fleet} from {self.began_at}"


class Check(models.Model):
    """A decision that the site has checked, with its latest outcome. One that never held has none."""

    decision = models.OneToOneField(Decision, models.PROTECT, primary_key=True, related_name="checked")
    entry = models.OneToOneField(Entry, models.PROTECT, null=True, related_name="+")
    outdated = models.BooleanField(
        default=False, help_text="Its traffic has changed since, so it is checked again."
    )

    ended_at = models.DateTimeField(null=True, help_text="The end of the time that was checked, if known.")
    reviewed = models.BooleanField(
        default=True, help_text="False until an outcome that lacks `target_kept` has been judged again."
    )

    def __str__(self) -> str:
        return f"the check of {self.decision}"
