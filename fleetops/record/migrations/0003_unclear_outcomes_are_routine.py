import json

from django.apps.registry import Apps
from django.db import migrations


def mark_routine(apps: Apps, schema_editor: object) -> None:
    outcomes = apps.get_model("record", "Body").objects.filter(kind="outcome", author="site")
    unclear = [
        seq
        for seq, content in outcomes.values_list("entry_id", "content").iterator()
        if json.loads(bytes(content))["verdict"] == "unclear"
    ]
    for seq in unclear:
        outcomes.filter(entry=seq).update(routine=True)


class Migration(migrations.Migration):
    dependencies = [("record", "0002_supersedes")]

    operations = [migrations.RunPython(mark_routine, migrations.RunPython.noop)]
