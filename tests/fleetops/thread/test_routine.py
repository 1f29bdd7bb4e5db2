"""The site's "cannot be judged" outcomes fold away like shapes."""

import re
from importlib import import_module

import pytest
from django.apps import apps

from fleetops.fleets.entries.notes import Note, respond
from fleetops.fleets.entries.redaction import draft_redaction
from fleetops.record import log
from fleetops.record.models import Body, Kind
from fleetops.thread import feeds
from fleetops.thread.export.writer import export
from tests.fleetops.thread.test_search import in_feed
from tests.fleetops.thread.views.test_public import listed
from tests.support.records import publish_shape


def publish_outcome(fleet, verdict):
    details = {"checks": fleet.decision_in_force().entry_id, "verdict": verdict, "cites": []}
    return log.append(fleet.draft(Kind.OUTCOME, details, text="Text")).seq


@pytest.mark.slow
def test_the_sites_unclear_outcomes_fold_everywhere_and_a_persons_do_not(client, admin, fleet, tmp_path):
    judged = publish_outcome(fleet, "wrong")
    opinion = respond(admin, Kind.OUTCOME, 3, Note("Text", verdict="unclear")).seq
    unclear = [publish_outcome(fleet, "unclear") for _ in range(feeds.MAX_ROUTINE + 2)][::-1]
    written = [opinion, judged, 3, 2, 1]
    front = client.get("/")
    assert listed(front) == [*unclear[:2], *written]
    assert front.text.count("entry outcome minor") == 2
    assert listed(client.get("/?kind=outcome")) == [*unclear, opinion, judged]
    assert in_feed(client.get("/feed.atom")) == [*unclear[: feeds.MAX_ROUTINE], *written]
    export(tmp_path / "copy")
    for name, seqs in (("index.html", listed(front)), ("archive/written-1.html", written)):
        assert re.findall(r'id="entry-(\d+)"', (tmp_path / "copy" / name).read_text()) == [*map(str, seqs)]


def test_folding_reveals_no_withheld_or_redacted_verdict(client, admin, fleet, make_fleet, tmp_path):
    private, seqs = make_fleet("private", level="private"), {}
    for each in (fleet, private):
        for verdict in ("unclear", "wrong"):
            seqs[each.name, verdict] = publish_outcome(each, verdict)
            for _ in range(3):
                publish_shape(fleet)
    for verdict in ("unclear", "wrong"):
        log.append(draft_redaction(admin, seqs["chat", verdict], "Why"))
    export(tmp_path / "copy")
    archive = re.findall(r'id="entry-(\d+)"', (tmp_path / "copy/archive/written-1.html").read_text())
    for shown in (listed(client.get("/")), in_feed(client.get("/feed.atom")), [*map(int, archive)]):
        for name in ("chat", "private"):
            assert (seqs[name, "unclear"] in shown) == (seqs[name, "wrong"] in shown)
    assert client.get("/?kind=outcome").text.count("entry outcome minor") == 4


def test_the_migration_marks_existing_unclear_outcomes(admin, fleet):
    redacted, unclear, _ = (publish_outcome(fleet, verdict) for verdict in ("unclear", "unclear", "right"))
    respond(admin, Kind.OUTCOME, 3, Note("Text", verdict="unclear"))
    log.append(draft_redaction(admin, redacted, "Why"))
    Body.objects.update(routine=False)
    import_module("fleetops.record.migrations.0003_unclear_outcomes_are_routine").mark_routine(apps, None)
    assert [row.entry_id for row in Body.objects.filter(routine=True)] == [unclear]
