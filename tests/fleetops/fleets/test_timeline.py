"""Seeded random histories. Everything that says which decision is in force must agree with a plain oracle."""

import random
import re
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import pytest
from asgiref.sync import async_to_sync
from django.utils import timezone

from fleetops.access.keys import create_key
from fleetops.access.models import Scope
from fleetops.dashboards.charts.decisions import decided_in
from fleetops.dashboards.charts.window import Window
from fleetops.fleets.controller.autoscaler import histories_of
from fleetops.fleets.decisions import submit
from fleetops.fleets.entries.redaction import draft_redaction
from fleetops.fleets.key_directory import KeyDirectory
from fleetops.fleets.proposals import Cancellation, Proposal
from fleetops.record import log
from fleetops.record.models import Body
from fleetops.sizing.cycles import Cycle
from fleetops.sizing.decided import decided_at
from fleetops.sizing.outcomes.findings import spans_in_force
from fleetops.storage import backup
from fleetops.thread.export.writer import export
from tests.support.commands import run

pytestmark = pytest.mark.slow

MINUTES = 120


@dataclass
class Told:
    seq: int
    size: int
    begins: int
    ends: int | None = None
    cancelled: bool = False


class Oracle:
    """Paints each decision over the minutes that it asks for, in the order of their beginnings."""

    def __init__(self, first):
        self.told = [first]

    def minutes(self):
        painted = [None] * MINUTES
        for each in sorted(self.told, key=lambda each: each.begins):
            if not each.cancelled:
                for minute in range(each.begins, each.ends or MINUTES):
                    painted[minute] = each
        return painted

    def scheduled(self, now):
        return [each for each in self.told if each.begins > now and not each.cancelled]

    def state(self, told, now):
        painted = self.minutes()
        if told.cancelled:
            return "cancelled"
        if painted[now] is told:
            return "in force"
        if told in painted[now:]:
            return "scheduled"
        return "ended" if told.ends and painted[told.ends - 1] is told else "superseded"


class History:
    def __init__(self, admin, fleet, seed, monkeypatch):
        self.admin, self.fleet, self.chance = admin, fleet, random.Random(seed)
        self.start, self.now = fleet.decision_in_force().begins_at, 0
        self.oracle = Oracle(Told(fleet.decision_in_force().entry_id, 2, 0))
        self.redactable = [self.oracle.told[0].seq]
        self.directory, self.key = KeyDirectory(), create_key(admin, admin, [Scope.INFER])
        monkeypatch.setattr(timezone, "now", lambda: self.time(self.now) + timedelta(seconds=0.5))

    def time(self, minute):
        return minute if minute is None else self.start + timedelta(minutes=minute)

    def step(self):
        self.chance.choice([self.decide] * 4 + [self.wait] * 3 + [self.cancel, self.redact])()

    def wait(self):
        self.now += self.chance.randint(1, 3)

    def decide(self):
        chance, oracle = self.chance, self.oracle
        begins = chance.choice([None, self.now + chance.randint(1, 5)])
        ends = chance.choice([None, *[(begins or self.now) + chance.randint(1, 6)] * 2])
        named = [each for each in oracle.scheduled(self.now) if chance.random() < 0.15]
        size, cancels = chance.randint(0, 3), [each.seq for each in named]
        proposal = Proposal(size, "Why", begins=self.time(begins), ends=self.time(ends), cancels=cancels)
        entry = submit(self.admin, self.fleet, proposal)
        cancelled = [each for each in oracle.scheduled(self.now) if each in named or each.begins == begins]
        for each in cancelled:
            each.cancelled = True
        before = oracle.minutes()
        oracle.told.append(Told(entry.seq, size, begins or self.now, ends))
        after, effects = oracle.minutes(), {each.seq: "cancels" for each in cancelled}
        for minute in range(self.now, MINUTES):
            if before[minute] is not after[minute]:
                effects[before[minute].seq] = (
                    "interrupts" if before[minute] in after[minute:] else "supersedes"
                )
        assert {each["entry"]: each["effect"] for each in entry.content["displaces"]} == effects
        self.redactable.append(entry.seq)

    def cancel(self):
        if scheduled := self.oracle.scheduled(self.now):
            (told := self.chance.choice(scheduled)).cancelled = True
            self.redactable.append(submit(self.admin, self.fleet, Cancellation([told.seq], "Why")).seq)

    def redact(self):
        if self.redactable:
            seq = self.redactable.pop(self.chance.randrange(len(self.redactable)))
            self.redactable.append(log.append(draft_redaction(self.admin, seq, "Why")).seq)

    def check_the_present(self):
        in_force, fleet = self.oracle.minutes()[self.now], self.fleet
        assert fleet.decision_in_force().entry_id == in_force.seq
        assert histories_of([fleet.id])[fleet.id].decision.entry_id == in_force.seq
        [caller] = async_to_sync(self.directory.__call__)().values()
        assert caller.routes["chat"].switched_off == (in_force.size == 0)

    def check_pages(self, client):
        oracle, now = self.oracle, self.now
        painted, shown = oracle.minutes(), client.get("/api/fleets/chat/").json()
        assert (shown["decision"]["seq"], shown["size"]["floor"]) == (painted[now].seq, painted[now].size)
        changes = [painted[at].seq for at in range(now + 1, MINUTES) if painted[at] is not painted[at - 1]]
        assert [each["entry"] for each in shown["to_come"]] == changes
        assert {each["seq"] for each in shown["scheduled"]} == {each.seq for each in oracle.scheduled(now)}
        listed = client.get("/api/entries/?kind=decision").json()["entries"]
        states = {each.seq: oracle.state(each, now) for each in oracle.told[-len(listed) :]}
        assert {each["seq"]: each["status"]["state"] for each in listed} == states
        told = self.chance.choice(oracle.told)
        kicker = re.search('class="kicker">(.*)</p>', client.get(f"/entries/{told.seq}/").text)[1]
        assert kicker.lower().endswith(oracle.state(told, now))

    def check_the_past(self):
        """As the charts, the shapes and the outcomes read it, from some minute on."""
        painted, first = self.oracle.minutes(), self.chance.randint(0, self.now)
        sizes, since = [each.size for each in painted[first:]], self.time(first)
        moments = since.timestamp() + 60 * np.arange(len(sizes))
        assert decided_at(self.fleet, moments).floor.tolist() == sizes
        past = self.now + 1 - first
        window = Window("", 60 * past, None, 60, 60, moments[: past + 1].tolist())
        assert decided_in(self.fleet, window).size[0].values == sizes[:past]
        for decision in self.fleet.decisions.all():
            spans = spans_in_force(self.fleet, decision, Cycle(since, self.time(MINUTES)))
            minutes = sum(each.seq == decision.entry_id for each in painted[first:])
            assert sum(each.seconds for each in spans) == 60 * minutes


@pytest.mark.parametrize("seed", range(8))
def test_every_reader_agrees_with_the_oracle(admin, fleet, client, monkeypatch, seed):
    history = History(admin, fleet, seed, monkeypatch)
    for number in range(30):
        history.step()
        history.check_the_present()
        if number % 5 == 4:
            history.check_pages(client)
    history.check_the_past()


@pytest.mark.any_database
@pytest.mark.parametrize("seed", [101])
def test_so_does_a_restored_site_and_an_export_that_was_kept_up_to_date(
    committing, admin, fleet, home, settings, client, monkeypatch, tmp_path, seed
):
    home.secret_key.write_text(settings.SECRET_KEY)
    history = History(admin, fleet, seed, monkeypatch)
    for number in range(24):
        history.step()
        if number == 6:
            backup.write(tmp_path / "site.fleetops")
        if number % 4 == 3:
            export(tmp_path / "copy")
            assert export(tmp_path / "copy", everything=True).written == 0
    Body.objects.filter(entry=2).update(content=b"{}")
    run(f"restore {tmp_path}/site.fleetops --replace --catch-up {tmp_path}/copy")
    for _ in range(5):
        history.check_the_present()
        history.check_pages(client)
        history.step()
    history.check_the_past()
