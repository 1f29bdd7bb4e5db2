"""The cold starts on a fleet's page."""

import re
import sys

import pytest

from fleetops.fleets.backends.options import BackendOptions
from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.fleets.entries.cold_starts import publish_cold_starts
from fleetops.fleets.entries.notes import Note, respond
from fleetops.fleets.entries.redaction import draft_redaction
from fleetops.fleets.lifecycle import add_fleet, remove_fleet
from fleetops.fleets.proposals import Proposal
from fleetops.fleets.setups import setups_of
from fleetops.record import log
from fleetops.record.models import Kind
from fleetops.thread.export.writer import export
from tests.support.records import publish_shape

COMMAND = f"{sys.executable} -m serving.paced --port {{port}}"


def section(html):
    found = re.search(r'<section aria-labelledby="cold-starts">(.*?)</section>', html, re.DOTALL)[1]
    return " ".join(re.sub("<[^>]+>", "", re.sub("<(br|td)>|&nbsp;", " ", found)).split())


@pytest.fixture
def launched(admin):
    return add_fleet(
        admin, "chat", Proposal(1, "Why"), command=COMMAND, settings=FleetSettings(model_name="Small")
    )


@pytest.fixture
def shown(client):
    return lambda: section(client.get("/fleets/chat/").text)


def start(fleet, *times_s, kind="fresh"):
    for seconds in times_s:
        facts = {"cold_start_s": seconds, "start_kind": kind} if seconds else {"failed": True}
        fleet.replicas.create(setup=fleet.replica_spec.setup, unpublished=True, **facts)
    publish_cold_starts(fleet, [])
    return log.head().seq


@pytest.mark.slow
def test_each_kind_is_shown_however_many_entries_follow_and_in_the_export(launched, shown, tmp_path):
    assert "No cold start is known for this configuration. The site publishes one when" in shown()
    start(launched, 6, None, 7, 11.5)
    start(launched, 0.2, kind="forked")
    for _ in range(5):
        publish_shape(launched)
    assert "Small: the configuration in force, entry 2." in shown()
    assert re.search(r"A new process measured, \d+ \w+ \d+ 7 s from 6 to 11.5 s 3, and 1 failed", shown())
    assert re.search(r"Forked from a standby measured, \d+ \w+ \d+ 0.2 s 1 ", shown())
    export(tmp_path / "copy")
    assert section((tmp_path / "copy/fleets/chat/index.html").read_text()) == shown()


def test_another_models_starts_are_not_passed_off_as_this_ones(admin, launched, shown):
    start(launched, 7)
    configure(admin, launched, FleetSettings(contact="Someone else"))
    assert "No cold start" not in shown()
    configure(
        admin,
        launched,
        FleetSettings(model_name="Large"),
        backend=BackendOptions(command=f"{COMMAND} --large"),
    )
    now, before = shown().split("Small")
    assert "Large: the configuration in force, entry 6. No cold start is known" in now
    assert before.startswith(": an earlier configuration, entry 5.")
    assert " 7 s " in before
    start(launched, 90)
    assert " 90 s " in shown().split("Small")[0]


def test_a_setup_that_the_fleet_returns_to_is_published_again(admin, launched, shown):
    start(launched, 7)
    for command in (f"{COMMAND} --large", COMMAND):
        configure(admin, launched, FleetSettings(), backend=BackendOptions(command=command))
    start(launched, 9)
    assert " 8 s from 7 to 9 s 2 " in shown().split("an earlier")[0]


def test_a_rollback_leaves_the_setup_as_it_was():
    first = {"engine": "built-in", "model": "small", "changed": []}
    tried, undone = first | {"model": "large", "changed": ["model"]}, first | {"changed": ["model", "undone"]}
    assert setups_of({2: first, 5: tried, 6: undone, 7: {}}) == {2: 2, 5: 5, 6: 2, 7: 7}


def test_a_fleet_that_the_site_does_not_start_says_so(client, fleet, make_observed):
    make_observed()
    assert "does not start its servers" in section(client.get("/fleets/chat/").text)
    assert "polled from Prometheus" in section(client.get("/fleets/seen/").text)


def test_corrections_redactions_and_removal_show(admin, launched, shown):
    fresh, forked = start(launched, 7), start(launched, 0.2, kind="forked")
    correction = respond(admin, Kind.CORRECTION, fresh, Note("The disk was cold."))
    log.append(draft_redaction(admin, forked, "Why"))
    remove_fleet(admin, launched, "Done")
    assert (f"Corrected in entry {correction.seq} 7 s" in shown(), "Forked" in shown()) == (True, False)
    log.append(draft_redaction(admin, 2, "Why"))
    assert shown().startswith(
        "Cold starts The model is unknown: the configuration, entry 2, which is redacted."
    )


def test_withheld_starts_and_configurations_are_not_shown(admin, client, launched, shown):
    start(launched, 7)
    choices = FleetSettings(level="private", model_name="Secret")
    configure(admin, launched, choices, backend=BackendOptions(command=f"{COMMAND} --large"))
    start(launched, 90)
    assert shown().startswith("Cold starts Small: the configuration, entry 2.")
    assert ("Secret" in shown(), "90" in shown()) == (False, False)
    client.force_login(admin)
    assert ("Secret" in shown(), "90 s" in shown()) == (True, True)
