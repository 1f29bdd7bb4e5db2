import pytest
from django.urls import reverse
from django.utils import timezone

from fleetops.access.keys import create_key
from fleetops.dashboards.admin import COLUMNS
from fleetops.fleets.models import Node

pytestmark = pytest.mark.slow


def test_the_django_admin_shows_every_table_and_changes_none(client, admin, fleet, make_user):
    make_user("maria", "infer")
    create_key(admin, admin, ["infer"])
    fleet.replicas.create().ejections.create(fleet=fleet, at=timezone.now(), reason="It hung.")
    fleet.scalings.create(before=0, after=2, reason="Decided.", readings={})
    Node.objects.create(name="far")
    client.force_login(admin)
    for model in COLUMNS:
        table, row = (
            reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_changelist"),
            model.objects.first(),
        )
        before = list(model.objects.values())
        assert client.get(table).status_code == 200
        assert admin.password not in client.get(f"{table}{row.pk}/change/").text
        for action in ("add/", f"{row.pk}/change/", f"{row.pk}/delete/"):
            assert client.post(table + action, {"floor": 9, "post": "yes"}).status_code == 403
        client.post(table, {"action": "delete_selected", "_selected_action": row.pk, "post": "yes"})
        assert list(model.objects.values()) == before
