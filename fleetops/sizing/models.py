from django.db import models
from django.utils import timezone

from fleetops.fleets.models import Decision, Fleet
from fleetops.record.models import Entry


class Hour(models.Model):
    """An hour of traffic that was imported or polled."""

    fleet = models.ForeignKey(Fleet, models.PROTECT, related_name="hours", db_index=False)
    started_at = models.DateTimeField()
    packed = models.BinaryField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["fleet", "started_at"], name="one_hour")]

    def __str__(self) -> str:
        return f"{self.fleet} from {self.started_at}"


class UndatedImport(models.Model):
    """Where traffic without dates was put, so that importing it again puts it in the same place."""

    fleet = models.ForeignKey(Fleet, models.PROTECT, related_name="undated_imports")
    digest = models.CharField(max_length=64)
    started_at = models.DateTimeField()

    def __str__(self) -> str:
        return self.digest


class Prometheus(models.Model):
    """Never published."""

    fleet = models.OneToOneField(Fleet, models.PROTECT, primary_key=True, related_name="prometheus")
    url = models.TextField()
    selector = models.TextField(blank=True)
    queries = models.JSONField(default=dict, blank=True, help_text="In place of vLLM's, by what each means.")
    headers = models.JSONField(default=dict, blank=True, help_text="Its credentials. Never shown.")
    polled_until = models.DateTimeField()
    due_at = models.DateTimeField(default=timezone.now, help_text="When it is next asked.")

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


class Shape(models.Model):
    """A cycle whose shape has been published, which happens once."""

    fleet = models.ForeignKey(Fleet, models.PROTECT, related_name="shapes", db_index=False)
    began_at = models.DateTimeField()
    ended_at = models.DateTimeField()
    peak_rate = models.FloatField(help_text="Requests a second. Never published.")
    entry = models.OneToOneField(Entry, models.PROTECT, related_name="+")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["fleet", "began_at"], name="one_shape")]

    def __str__(self) -> str:
        return f"{self.fleet} from {self.began_at}"


class Check(models.Model):
    """A decision that the site has checked, which happens once. One that never held has no outcome."""

    decision = models.OneToOneField(Decision, models.PROTECT, primary_key=True, related_name="checked")
    entry = models.OneToOneField(Entry, models.PROTECT, null=True, related_name="+")
    outdated = models.BooleanField(
        default=False, help_text="Its traffic has changed since, so it is checked again."
    )

    def __str__(self) -> str:
        return f"the check of {self.decision}"
