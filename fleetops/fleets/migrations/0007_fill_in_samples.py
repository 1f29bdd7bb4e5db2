from typing import Any

from django.db import migrations
from django.db.models import F


def fill_in(apps: Any, schema_editor: Any) -> None:
    """As nearly as the older columns tell."""
    for fleet in apps.get_model("fleets", "Fleet").objects.all():
        fleet.samples.update(ready_replica_s=F("ready_slot_s") / fleet.slots, unplaced=F("refused"))


class Migration(migrations.Migration):
    dependencies = [("fleets", "0006_rollups_and_interventions")]
    operations = [migrations.RunPython(fill_in, migrations.RunPython.noop)]
