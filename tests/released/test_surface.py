"""A program that follows a released version's documentation keeps working."""

import json
import re
from argparse import SUPPRESS

import pytest
from django.urls import get_resolver

from fleetops.access.models import User
from fleetops.fleets.models import Fleet
from fleetops.record import log
from fleetops.sizing.importers.hints import UNITS_S
from serving.api.endpoints import ENDPOINTS
from serving.protocol import redis_keys
from serving.protocol.messages import NodeReport
from serving.protocol.redis_clients import shared_time
from tests.support.commands import parsers, run
from tests.support.released import RELEASES, assert_still_offered, fields_of


def test_commands_and_flags():
    def lines():
        for name, parser in parsers():
            shown = [
                each
                for each in parser._actions
                if each.help != SUPPRESS and not isinstance(each.choices, dict)
            ]
            required = [
                each.option_strings[0] if each.option_strings else "ARGUMENT"
                for each in shown
                if each.required
            ]
            yield " ".join([name, "needs:", *sorted(required)])
            for each in shown:
                for flag in each.option_strings:
                    values = each.choices or ([""] if each.nargs == 0 else ["VALUE"])
                    if each.dest == "duration_unit":
                        # It also takes a column's name, so its units are no longer argparse's choices.
                        values = [each.type(unit)[1] for unit in UNITS_S]
                    yield from (f"{name} {flag} {value}".strip() for value in values)

    assert_still_offered("commands", lines())


def test_routes():
    def patterns(resolver):
        for each in resolver.url_patterns:
            if not hasattr(each, "url_patterns"):
                yield "/" + re.sub(r"\(\?P<(\w+)>[^)]*\[[^)]*\)", r"<\1>", str(each.pattern))[1:-2].replace(
                    "\\", ""
                )
            elif not str(each.pattern):
                yield from patterns(each)

    assert_still_offered("routes", [*patterns(get_resolver()), *(f"/v1{path}" for path in ENDPOINTS)])


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES[-1:], ids=lambda each: each.name)
def test_json_fields_and_metrics(restored, redis, client):
    Fleet.objects.get(name="chat").replicas.create(state="ready")
    redis.hset(redis_keys.NODE_REPORTS, "local", NodeReport(at=shared_time(redis) + 2).model_dump_json())
    documents = {"status": json.loads(run("status --json"))}
    client.force_login(User.objects.get(username="admin"))
    for path in ("/api/", "/api/entries/", "/api/fleets/", "/api/fleets/chat/", "/api/entries/0/"):
        documents[path] = client.get(path).json()
    documents["/api/entries/N/"] = [
        client.get(f"/api/entries/{n + 1}/").json() for n in range(log.head().seq)
    ]
    assert_still_offered(
        "json", (field for name, each in documents.items() for field in fields_of(each, f"{name} "))
    )
    assert_still_offered("metrics", re.findall(r"# TYPE (.*)", client.get("/metrics").text))
