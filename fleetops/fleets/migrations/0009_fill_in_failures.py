from typing import Any

from django.db import migrations


def fill_in(apps: Any, schema_editor: Any) -> None:
    """Each stored replica that failed gets its event."""
    event = apps.get_model("fleets", "ReplicaEvent")
    failed = apps.get_model("fleets", "Replica").objects.filter(failed=True).exclude(stopped_at=None)
    event.objects.bulk_create(
        event(fleet_id=fleet_id, replica_id=replica_id, at=at, kind="failure", reason=reason)
        for fleet_id, replica_id, at, reason in failed.values_list("fleet", "id", "stopped_at", "reason")
    )


class Migration(migrations.Migration):
    dependencies = [("fleets", "0008_replica_events_and_reading_offsets")]
    operations = [migrations.RunPython(fill_in, migrations.RunPython.noop)]
