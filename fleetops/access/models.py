from django.contrib.auth.models import AbstractUser
from django.core.validators import RegexValidator
from django.db import models

FLEET_ID_LENGTH = 32


class Scope(models.TextChoices):
    INFER = "infer"
    REPLY = "reply"
    DECIDE = "decide"
    METRICS = "metrics"
    OPERATE = "operate"


class User(AbstractUser):
    """An admin is a Django superuser. Being staff gives nothing by itself."""

    username = models.CharField(
        "name",
        max_length=64,
        unique=True,
        validators=[
            # A name is also a principal in allowed_signers, where other characters form patterns.
            RegexValidator(
                r"\A[a-z0-9][a-z0-9._-]*\Z",
                "Use lower-case letters, digits, '.', '_' and '-', starting with a letter or digit.",
            ),
            RegexValidator(r"\Asite\Z", "That name is reserved. Choose another.", inverse_match=True),
        ],
    )
    responsible = models.ForeignKey(
        "self",
        models.PROTECT,
        null=True,
        blank=True,
        related_name="agents",
        help_text="For an agent, the person who answers for it. Empty for a person.",
    )

    @property
    def identity(self) -> dict[str, str]:
        """How an entry names its author."""
        if self.responsible:
            return {"name": self.username, "type": "agent", "responsible": self.responsible.username}
        return {"name": self.username, "type": "person"}


class Grant(models.Model):
    user = models.ForeignKey(User, models.CASCADE, related_name="grants")
    scope = models.CharField(max_length=16, choices=Scope)
    fleet_id = models.CharField(max_length=FLEET_ID_LENGTH, blank=True, help_text="Empty for every fleet.")
    expires_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["user", "scope", "fleet_id"], name="one_grant")]

    def __str__(self) -> str:
        return f"{self.scope} to {self.user}"


class ApiKey(models.Model):
    id = models.CharField(primary_key=True, max_length=16, help_text="The key's first characters.")
    digest = models.CharField(max_length=64, unique=True)
    user = models.ForeignKey(User, models.CASCADE, related_name="keys")
    scopes = models.JSONField()
    fleet_id = models.CharField(max_length=FLEET_ID_LENGTH, blank=True, help_text="Empty for every fleet.")
    created_at = models.DateTimeField(auto_now_add=True)
    revoked_at = models.DateTimeField(null=True, blank=True)
    # Each is empty for no limit.
    max_concurrent = models.PositiveBigIntegerField(null=True, blank=True)
    requests_per_minute = models.PositiveBigIntegerField(null=True, blank=True)
    tokens_per_minute = models.PositiveBigIntegerField(null=True, blank=True)

    LIMITS = ("max_concurrent", "requests_per_minute", "tokens_per_minute")

    def __str__(self) -> str:
        return self.id
