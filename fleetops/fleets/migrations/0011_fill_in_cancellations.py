"""A cancelled decision was stored as one that ends as it begins, with no note of what cancelled it."""

import json
from datetime import datetime
from typing import Any

from django.db import migrations
from django.db.models import F
from django.db.models.functions import TruncSecond


def terms_of(body: Any) -> dict[str, Any]:
    """From a decision's body or its redaction. Empty if it was withheld and then redacted."""
    while body.redacted_by_id:
        body = body.redacted_by.body
    stated: dict[str, Any] = json.loads(bytes(body.content) or b"{}")
    return stated.get("terms") or stated


def fill_in(apps: Any, schema_editor: Any) -> None:
    decisions = apps.get_model("fleets", "Decision").objects.order_by("entry_id")
    for cancelled in decisions.filter(timed=True, ends_at=F("begins_at")):
        later = decisions.filter(fleet=cancelled.fleet_id, entry__gt=cancelled.entry_id)
        found = None
        for each in later.filter(entry__time__lte=cancelled.begins_at):
            terms = terms_of(each.entry.body)
            if cancelled.entry_id in terms.get("cancels", ()) or each.begins_at == cancelled.begins_at:
                found = each
                break
            if "cancels" not in terms:
                found = found or each
        if found:
            cancelled.cancelled_by_id = found.entry_id
            if "until" in (own := terms_of(cancelled.entry.body)):
                cancelled.ends_at = own["until"] and datetime.fromisoformat(own["until"])
            cancelled.save()
    for overtaken in decisions.filter(timed=True, cancelled_by=None, begins_at__gt=F("fleet__removed_at")):
        if removal := decisions.filter(fleet=overtaken.fleet_id, entry__gt=overtaken.entry_id).last():
            overtaken.cancelled_by_id = removal.entry_id
            overtaken.save()
    # As entries state their times, so that a site that catches up orders decisions the same way.
    decisions.update(begins_at=TruncSecond("begins_at"))


class Migration(migrations.Migration):
    dependencies = [("fleets", "0010_cancellations_and_advice")]
    operations = [migrations.RunPython(fill_in, migrations.RunPython.noop)]
