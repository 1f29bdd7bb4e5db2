"""The audit log: logins, changes to users, grants and keys, and operations. Decisions are on the record."""

from collections.abc import Mapping
from contextvars import ContextVar
from datetime import datetime, timedelta

from django.contrib.sessions.models import Session
from django.db.models import Q, QuerySet
from django.utils import timezone

from fleetops.access.models import Event
from fleetops.access.permissions import ADMINISTER, Actor, author_of, require

RETENTION = timedelta(days=365)

# The client's IP address in the current request. Empty in a command.
address: ContextVar[str] = ContextVar("address", default="")


def log_event(actor: Actor | None, topic: Event.Topic, text: str, fleet_id: str = "") -> None:
    """Adds an event to the audit log. Call it in the transaction that makes the change."""
    name = author_of(actor).username if actor else ""
    Event.objects.create(topic=topic, actor=name, address=address.get()[:64], fleet_id=fleet_id, text=text)


def describe_expiry(time: datetime | None) -> str:
    return f" until {time:%Y-%m-%d %H:%M} UTC" if time else ""


def events(actor: Actor, fleet_names: Mapping[str, str], topic: str = "", words: str = "") -> QuerySet[Event]:
    """Finds the events that match every word. `fleet_names` maps ids to names, also of removed fleets."""
    require(actor, ADMINISTER)
    found = Event.objects.filter(Q(topic=topic) if topic else Q()).order_by("-id")
    for word in words.split():
        fleet_ids = [fleet_id for fleet_id, name in fleet_names.items() if name.lower() == word.lower()]
        found = found.filter(
            Q(actor=word) | Q(address=word) | Q(fleet_id__in=fleet_ids) | Q(text__icontains=word)
        )
    return found


def delete_expired() -> None:
    """Deletes old audit events and expired sessions."""
    now = timezone.now()
    Event.objects.filter(at__lt=now - RETENTION).delete()
    Session.objects.filter(expire_date__lt=now).delete()
