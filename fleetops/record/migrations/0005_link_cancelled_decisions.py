import json
from typing import Any

from django.db import migrations


def link(apps: Any, schema_editor: Any) -> None:
    decisions, link = (
        apps.get_model("record", "Body").objects.filter(kind="decision"),
        apps.get_model("record", "Link"),
    )
    found = [
        link(source_id=seq, relation="cancels", target_id=target)
        for seq, content in decisions.values_list("entry_id", "content").iterator()
        for target in json.loads(bytes(content) or b"{}").get("cancels", ())
    ]
    link.objects.bulk_create(found, ignore_conflicts=True)


class Migration(migrations.Migration):
    dependencies = [("record", "0004_cancels")]
    operations = [migrations.RunPython(link, migrations.RunPython.noop)]
