"""Lists the traffic that is already stored as imports, and has every shape checked against it."""

from datetime import timedelta

import numpy as np
from django.apps.registry import Apps
from django.db import migrations
from django.db.models import Exists, OuterRef

from fleetops.sizing.traffic.hours import HOUR, Seconds

# Nothing says which import stored an hour. A jump by this factor, from at least so many, suggests another.
JUMP, FEWEST = 1000, 1000
UPGRADE = 1


def list_stored_traffic(apps: Apps, schema_editor: object) -> None:
    hours = apps.get_model("sizing", "Hour").objects
    for fleet_id in list(hours.values_list("fleet_id", flat=True).distinct()):
        _list_imports(apps, fleet_id)
    shapes = apps.get_model("sizing", "Shape").objects
    shapes.update(change=UPGRADE)
    overlapping = hours.filter(
        fleet=OuterRef("fleet"),
        started_at__gt=OuterRef("began_at") - HOUR,
        started_at__lt=OuterRef("ended_at"),
    )
    shapes.filter(Exists(overlapping)).update(imported_digest="unknown")


def _list_imports(apps: Apps, fleet_id: str) -> None:
    hours, imports, layers, places = (
        apps.get_model("sizing", name).objects.filter(fleet_id=fleet_id)
        for name in ("Hour", "Import", "Layer", "UndatedImport")
    )
    source, last = None, 0.0
    for hour in hours.order_by("started_at").iterator(chunk_size=200):
        seconds = Seconds.unpack(bytes(hour.packed))
        known = np.flatnonzero(np.any([each.known for each in seconds.series.values()], axis=0))
        began_at, ended_at = (
            hour.started_at + timedelta(seconds=int(at)) for at in (known[0], known[-1] + 1)
        )
        low, high = sorted((last, seconds.total))
        last = seconds.total
        if source is None or began_at - source.ended_at >= HOUR or high > JUMP * max(low, FEWEST):
            number = source.number + 1 if source else 1
            source = imports.model(fleet_id=fleet_id, number=number, began_at=began_at, requests=0)
        source.ended_at, source.requests = ended_at, source.requests + seconds.total
        source.series = sorted({*source.series, *seconds.series})
        source.save()
        layers.create(fleet_id=fleet_id, started_at=hour.started_at, source=source, packed=hour.packed)
    for place in places:
        place.source = imports.filter(ended_at__gt=place.started_at).order_by("number").first()
        place.save()


class Migration(migrations.Migration):
    dependencies = [("sizing", "0003_imports_and_corrections")]

    operations = [migrations.RunPython(list_stored_traffic, migrations.RunPython.noop)]
