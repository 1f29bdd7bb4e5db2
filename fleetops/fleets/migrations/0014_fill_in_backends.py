"""Turns the columns that said what a fleet runs into one backend spec, and gives each replica its runtime."""

from typing import Any

from django.db import migrations

COLUMNS = (
    *("model", "revision", "model_stamp", "trust_remote_code", "weight_bytes", "slot_bytes"),
    *("command", "urls", "upstream_model", "observed"),
)


def backend_spec(row: dict[str, Any]) -> dict[str, Any]:
    if row["observed"]:
        kind, names = "observed", []
    elif row["urls"]:
        kind, names = "external", ["urls", "upstream_model"]
    elif row["command"]:
        kind, names = "command", ["command", "upstream_model"]
    else:
        kind, names = "built-in", ["model", "trust_remote_code", "stamp", "weight_bytes", "slot_bytes"]
    values = row | {"stamp": row["model_stamp"]}
    return {"kind": kind} | {name: values[name] for name in ["revision", *names]}


def fill_in(apps: Any, _: Any) -> None:
    fleets, replicas = (apps.get_model("fleets", name).objects for name in ("Fleet", "Replica"))
    for row in list(fleets.values("id", "rollback_to", *COLUMNS)):
        filled = {"backend_spec": backend_spec(row)}
        if earlier := row["rollback_to"]:
            others = {name: value for name, value in earlier.items() if name not in COLUMNS}
            filled["rollback_to"] = others | {"backend_spec": backend_spec(row | earlier)}
        fleets.filter(id=row["id"]).update(**filled)
    replicas.filter(key="").update(runtime="external")
    # A removed fleet's replicas have an empty spec if they ran a command.
    replicas.exclude(key="").exclude(spec__model__location__isnull=False).update(runtime="command")


def put_back(apps: Any, _: Any) -> None:
    def columns(spec: dict[str, Any]) -> dict[str, Any]:
        values = spec | {"model_stamp": spec.get("stamp", ""), "observed": spec["kind"] == "observed"}
        return {name: values.get(name, model._meta.get_field(name).get_default()) for name in COLUMNS}

    model = apps.get_model("fleets", "Fleet")
    for row in list(model.objects.values("id", "rollback_to", "backend_spec")):
        if earlier := row["rollback_to"]:
            earlier |= columns(earlier.pop("backend_spec"))
        model.objects.filter(id=row["id"]).update(**columns(row["backend_spec"]), rollback_to=earlier)


class Migration(migrations.Migration):
    dependencies = [("fleets", "0013_backends")]

    operations = [migrations.RunPython(fill_in, put_back)]
