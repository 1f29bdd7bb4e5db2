from typing import Any

from django.db import migrations, models


def divide_keys(apps: Any, schema_editor: Any) -> None:
    """`upstream_keys` also held the keys of servers that were no longer listed."""
    for fleet in apps.get_model("fleets", "Fleet").objects.exclude(upstream_keys={}):
        keys = fleet.upstream_keys
        listed = fleet.replicas.filter(stopped_at=None, key="")
        fleet.replica_keys = {each.id: keys[each.url] for each in listed if each.url in keys}
        fleet.upstream_keys = {url: keys[url] for url in fleet.urls if url in keys}
        if fleet.previous:
            fleet.previous["upstream_keys"] = {u: keys[u] for u in fleet.previous["urls"] if u in keys}
        fleet.save()


class Migration(migrations.Migration):
    dependencies = [("fleets", "0011_fill_in_cancellations")]
    operations = [
        migrations.AddField(
            model_name="fleet",
            name="replica_keys",
            field=models.JSONField(
                blank=True, default=dict, help_text="By replica, the upstream key of each server in use."
            ),
        ),
        migrations.RunPython(divide_keys, migrations.RunPython.noop),
    ]
