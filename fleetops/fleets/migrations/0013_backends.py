from django.db import migrations, models

import fleetops.fleets.models.fleet


class Migration(migrations.Migration):
    dependencies = [("fleets", "0012_replica_keys")]

    operations = [
        migrations.RenameField("fleet", "previous", "rollback_to"),
        migrations.RenameField("fleet", "updated_at", "rollout_began_at"),
        migrations.RenameField("replica", "recipe", "spec"),
        migrations.AddField(
            "fleet", "backend_spec", models.JSONField(default=fleetops.fleets.models.fleet.no_backend_spec)
        ),
        migrations.AddField("replica", "runtime", models.CharField(default="engine", max_length=16)),
    ]
