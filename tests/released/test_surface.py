"""A program that was written against a released version keeps working."""

import json
import os
import re
import shlex
import subprocess
import sys
from argparse import SUPPRESS
from pathlib import Path

import pytest
from django.core.management import get_commands, load_command_class
from django.urls import get_resolver

from fleetops.access.models import User
from fleetops.cli.base import actions_of
from fleetops.cli.demo.tour import write_days
from fleetops.cli.main import USAGE
from fleetops.fleets.models import Fleet
from fleetops.record import log
from serving.api.request_body import PROMPT_FIELDS
from serving.protocol import redis_keys
from serving.protocol.messages import NodeReport
from serving.protocol.redis_clients import shared_time
from tests.support.commands import run
from tests.support.released import RELEASES, assert_still_offered, fields_of

COMMANDS = sorted(name for name, app in get_commands().items() if app == "fleetops.cli")
REPORTS = ("status", "fleet list", "node list", "user list", "group list", "key list", "signer list", "audit")


def parsers():
    for name in COMMANDS:
        yield name, (parser := load_command_class("fleetops.cli", name).create_parser("fleetops", name))
        yield from ((f"{name} {action}", own) for action, own in actions_of(parser).items())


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

    assert_still_offered("routes", [*patterns(get_resolver()), *(f"/v1{path}" for path in PROMPT_FIELDS)])


@pytest.mark.parametrize("release", RELEASES[-1:], ids=lambda each: each.name)
def test_json_fields_and_metrics(restored, redis, client, tmp_path):
    Fleet.objects.get(name="chat").replicas.create(state="ready")
    redis.hset(redis_keys.NODE_REPORTS, "local", NodeReport(at=shared_time(redis) + 2).model_dump_json())
    write_days(day := tmp_path / "day.csv", 60, 1, seed=0)
    writers = [f"export {tmp_path}/copy", f"verify {tmp_path}/copy", f"backup {tmp_path}/file"]
    writers += [f"import seen {day} --start 2026-02-01T00:00:00Z", f"advise {day}"]
    documents = {line: json.loads(run(f"{line} --json")) for line in (*REPORTS, *writers)}
    documents = {line if line in REPORTS else line.split()[0]: each for line, each in documents.items()}
    client.force_login(User.objects.get(username="admin"))
    for path in ("/api/", "/api/entries/", "/api/fleets/", "/api/fleets/chat/", "/api/entries/0/"):
        documents[path] = client.get(path).json()
    documents["/api/entries/N/"] = [
        client.get(f"/api/entries/{n + 1}/").json() for n in range(log.head().seq)
    ]
    documents["restore"] = restored
    assert_still_offered(
        "json", (field for name, each in documents.items() for field in fields_of(each, f"{name} "))
    )
    assert_still_offered("metrics", re.findall(r"# TYPE (.*)", client.get("/metrics").text))


def test_every_command_is_listed_and_has_an_example_that_it_would_accept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    whole = dict(parsers())
    for name, parser in whole.items():
        heading, *examples = parser.format_help().rpartition("\n\n")[2].splitlines()
        assert (name, heading, bool(examples)) == (name, "example:", True)
        for _, command, *words in map(shlex.split, examples):
            for file in (word for word in words if re.fullmatch(r"[\w~./-]+\.(pub|csv|md|json|txt)", word)):
                if (path := Path(file).expanduser().absolute()).is_relative_to(tmp_path):
                    path.parent.mkdir(exist_ok=True)
                    path.write_text("text")
            whole[command].parse_args(list(map(os.path.expanduser, words)))
    listed = {
        name for line in USAGE.splitlines() if line[:2] == "  " for name in re.findall(r"\w+", line[:18])
    }
    assert listed == set(COMMANDS)


def test_no_help_imports_torch_or_makes_a_home(tmp_path):
    code = f"""if True:
        import contextlib, sys
        from fleetops.cli.main import main
        for name in {COMMANDS}:
            sys.argv[1:] = [name, "--help"]
            with contextlib.suppress(SystemExit):
                main()
        sys.exit(bool({{"torch", "transformers"}} & set(sys.modules)))"""
    environment = os.environ | {"FLEETOPS_HOME": str(tmp_path / "home")}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("example:"), list(tmp_path.iterdir())) == (
        0,
        len(COMMANDS),
        [],
    )
