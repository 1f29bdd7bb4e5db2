from typing import Any

from django.db import migrations


def mark_removed(apps: Any, schema_editor: Any) -> None:
    """Removal was the only way to become inactive."""
    apps.get_model("access", "User").objects.filter(is_active=False).update(removed=True)


class Migration(migrations.Migration):
    dependencies = [("access", "0003_groups_expiry_and_audit")]
    operations = [migrations.RunPython(mark_removed, migrations.RunPython.noop)]
