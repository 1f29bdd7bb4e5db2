"""Imports as a user makes them, and the shapes that the site then publishes."""

from datetime import timedelta

import numpy as np
from django.utils import timezone

from fleetops.record.models import Body, Kind
from fleetops.sizing.shapes.publisher import publish_shapes
from fleetops.sizing.traffic.imports import import_traffic
from tests.support.traffic import midnight, rates, swell


def put_days(admin, fleet, days_ago, factors, **gauges):
    """A day for each factor, whose peak is that many times 8 requests a second. Gives the import's number."""
    a_second = np.concatenate([factor * swell(1, 8, 24) for factor in factors])
    return import_traffic(
        admin, fleet, rates(a_second, 3600, midnight(days_ago), **gauges), force=True
    ).number


def new_shapes(fleet, after=timedelta(minutes=1)):
    """The entries that the site publishes when it next looks."""
    shapes = Body.objects.filter(kind=Kind.SHAPE).order_by("entry_id")
    known = shapes.count()
    publish_shapes(fleet, timezone.now() + after)
    return [each.entry for each in shapes[known:]]


def figure(entry, name="Peak of demand"):
    return next((each["value"] for each in entry.content["figures"] if each["name"] == name), None)
