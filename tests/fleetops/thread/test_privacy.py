"""Plants a marker in everything internal, then reads everything that an anonymous reader can."""

import re
from datetime import timedelta

import pytest
from django.test import Client

from fleetops.access.keys import create_key
from fleetops.access.models import Scope
from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.fleets.decisions import decide
from fleetops.fleets.entries.cold_starts import publish_cold_starts
from fleetops.fleets.entries.notes import Note, respond, write_lesson
from fleetops.fleets.entries.redaction import draft_redaction
from fleetops.fleets.lifecycle import add_fleet
from fleetops.fleets.proposals import Proposal
from fleetops.record import log
from fleetops.record.models import Kind
from fleetops.thread.export.writer import export
from tests.support.crawling import crawl
from tests.support.records import add_samples, publish_shape

VOLUME = 7654321
HIDDEN = "marker-fleet"


@pytest.fixture
def markers(admin, make_user, make_fleet, register_key, settings, tmp_path):
    admin.email = admin.first_name = "MARKER-mail"
    admin.save()
    own_key, api_key = (
        register_key(admin),
        create_key(admin, make_user("marker-client", Scope.INFER), [Scope.INFER]),
    )
    urls, upstream = ["http://marker-host.invalid:1/MARKER/v1"], "s3://MARKER-bucket/weights?token=MARKER"
    public = add_fleet(admin, "chat", Proposal(1, "Why"), urls=urls, upstream_model=upstream)
    public.replicas.create(
        id="MARKER-replica",
        node="MARKER-node",
        url=urls[0],
        reason="MARKER-log",
        state="ready",
        cold_start_s=2,
        start_kind="fresh",
        setup=public.replica_spec.setup,
        unpublished=True,
        log="MARKER-log",
    )
    publish_cold_starts(public, [])
    add_samples(public, VOLUME)
    write_lesson(admin, public, Note("Text", title="Title", measured=timedelta(hours=1)))
    export(tmp_path / "export")

    regretted = decide(
        admin, public, Proposal(1, "MARKER", rejected=["MARKER"], prediction="MARKER"), sign=own_key.sign
    )
    titled = write_lesson(admin, public, Note("MARKER", [regretted.entry_id, 3], "MARKER"))
    export(tmp_path / "export")
    for seq in (regretted.entry_id, titled.seq):
        log.append(draft_redaction(admin, seq, "Why"))

    private = make_fleet(HIDDEN, level="private", contact="MARKER", device="MARKER")
    secret = decide(make_user("marker-author", Scope.DECIDE, private), private, Proposal(1, "MARKER", [3]))
    respond(admin, Kind.OUTCOME, secret.entry_id, Note("MARKER", verdict="wrong"))
    publish_shape(private)
    log.append(draft_redaction(admin, secret.entry_id + 1, "Why"))
    decide(admin, public, Proposal(1, "Public", [secret.entry_id]))

    configure(admin, turned := make_fleet("turned"), FleetSettings(level="private", contact="MARKER"))
    respond(admin, Kind.CORRECTION, turned.decision_in_force().entry_id, Note("MARKER"))
    decide(admin, turned, Proposal(3, "MARKER"))
    home = settings.HOME
    secrets = [
        api_key[:13],
        settings.SECRET_KEY,
        home.signing_key.read_text().splitlines()[3],
        str(home.path),
    ]
    return ["marker", private.id, str(VOLUME), f"{VOLUME * 10:,}", *secrets]


def starting_points():
    seqs, names = range(1, log.head().seq + 1), ("chat", "turned")
    return [
        *("/", "/?all=1", "/feed.atom", "/llms.txt", "/sitemap.xml", "/robots.txt", "/healthz"),
        *("/api/", "/api/entries/", "/api/entries/?before=12", "/api/fleets/"),
        *(f"{prefix}/fleets/{name}/" for name in names for prefix in ("", "/api")),
        *(f"{prefix}/entries/{seq}/" for seq in seqs for prefix in ("", "/api")),
        *(f"{prefix}?about={seq}" for seq in seqs for prefix in ("/", "/api/entries/")),
        *(f"/?kind={kind}" for kind in Kind.values),
        *(f"/log/{seq:06}.body.json{end}" for seq in seqs for end in ("", ".sig")),
    ]


def leaks(texts, markers):
    return [
        (where, marker)
        for where, text in texts.items()
        for marker in markers
        if marker.lower() in text.lower()
    ]


@pytest.mark.slow
def test_no_marker_reaches_an_anonymous_reader(markers, client, tmp_path):
    read = {
        path: response.text + str(response.headers)
        for path, response in crawl(client, starting_points()).items()
    }
    export(tmp_path / "export")
    read |= {
        file: str(file.relative_to(tmp_path)) + file.read_text()
        for file in (tmp_path / "export").rglob("*")
        if file.is_file()
    }
    assert len(read) > 300
    assert leaks(read, markers) == []


@pytest.mark.slow
def test_an_anonymous_reader_learns_nothing_by_guessing(markers, client, make_user):
    outsider = Client()
    outsider.force_login(make_user("outsider", Scope.INFER))
    for path in (
        *("/?q=%s", "/?fleet=%s", "/api/entries/?q=%s", "/api/entries/?fleet=%s", "/api/fleets/%s/"),
        *(
            "/fleets/%s/",
            "/fleets/%s/feed.atom",
            "/fleets/%s/decide/",
            "/fleets/%s/lesson/",
            "/dashboard/%s/",
        ),
    ):
        for asker in (client, outsider):
            right, wrong = (asker.get(path % guess) for guess in (HIDDEN, "nonsuch-name"))
            assert (right.status_code, len(right.content)) == (wrong.status_code, len(wrong.content)), path
    assert client.get("/api/entries/?author=marker-author").json()["entries"] == []
    assert [entry["seq"] for entry in client.get("/api/entries/?about=3").json()["entries"]] == [17, 5, 4]
    assert "In force" not in client.get("/entries/19/").text + client.get("/fleets/turned/").text


@pytest.mark.parametrize("scope", [Scope.REPLY, Scope.METRICS])
def test_a_grantee_reads_their_private_fleet_and_can_view_it_anonymously(
    client, make_fleet, make_user, scope
):
    own, _ = make_fleet(HIDDEN, level="private"), make_fleet("others", level="private")
    client.force_login(grantee := make_user("grantee", scope, own))
    bearer = {"Authorization": f"Bearer {create_key(grantee, grantee, [scope])}"}
    for response in (
        client.get("/"),
        client.get("/log/000003.body.json"),
        Client().get("/api/fleets/", headers=bearer),
    ):
        assert (HIDDEN in response.text, "others" in response.text) == (True, False)
        assert "no-store" in response["Cache-Control"]
    assert "withheld from the public" in client.get("/entries/3/").text
    for path in ("/?as=stranger", "/entries/3/?as=stranger", "/log/?as=stranger"):
        assert HIDDEN not in (text := client.get(path).text)
        assert all(
            link.endswith("as=stranger") for link in re.findall(r'href="(/entries/\d+/[^"]*)">(?!Back)', text)
        )
