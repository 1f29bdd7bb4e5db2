"""Builds entries, samples and forged exports for tests."""

import json
import math
from datetime import timedelta

import msgspec
from django.utils import timezone

from fleetops.access.models import ApiKey, Grant, Scope, User
from fleetops.fleets.metrics.key_usage import pack
from fleetops.fleets.metrics.rollups import roll_up
from fleetops.fleets.models import Sample
from fleetops.record import format as fmt
from fleetops.record import log, sshsig
from fleetops.record.figures import MAX_CHARTS, MAX_POINTS, MAX_SERIES, Chart, Figure, Series, at_level
from fleetops.record.models import Kind
from fleetops.record.verify import verify
from fleetops.thread.export.writer import export
from serving.router.metrics.meter import KeyUsage, RequestCounts


def verify_stored(folder):
    export(folder / "export")
    return verify(str(folder / "export"))


def publish_shape(fleet, *, largest=False):
    points, series, charts = (MAX_POINTS, MAX_SERIES, MAX_CHARTS) if largest else (6, 2, 1)
    lines = [
        Series(f"Day {day}", [None if at == 2 else (at * 13.37 + day * 20) % 100 for at in range(points)])
        for day in range(series)
    ]
    chart = Chart(
        "Demand", "% of peak", "imported", "Hour", [f"25 Dec {at:02}:00" for at in range(points)], lines
    )
    figures = [Figure("Plateau", 61.5, "% of peak", "simulated")]
    return log.append(fleet.draft(Kind.SHAPE, at_level(fleet.level, figures, [chart] * charts)))


def add_samples(fleet, requests=5):
    """Adds ten minutes of samples at 50% utilization, ending a minute ago."""
    now = timezone.now()
    for minute in range(1, 11):
        ended_at = now - timedelta(minutes=minute)
        fleet.samples.create(
            started_at=ended_at - timedelta(minutes=1),
            ended_at=ended_at,
            busy_slot_s=240,
            ready_slot_s=480,
            queue_times={"5": requests},
        )
    roll_up()


def add_traffic(fleet, key_ids=(), replica_ids=(), *, minutes=60, every_s=5, until=None):
    """Adds samples of traffic that rises and falls, ending now, and returns them."""
    until, count, samples = until or timezone.now(), minutes * 60 // every_s, []
    for number in range(count):
        requests = 2 + round(every_s * 4 * math.sin(math.pi * number / count))
        own = RequestCounts(
            busy_slot_s=requests / 2,
            ready_slot_s=4 * every_s,
            queue_times={"1": requests - 1, "300": 1},
            first_tokens={"50": requests - 1, "500": 1},
            latencies={"500": requests - 1, "2000": 1},
            admitted=requests,
            prompt_tokens=100 * requests,
            completion_tokens=20 * requests,
        )
        total, ended_at = RequestCounts(), until - timedelta(seconds=(count - number) * every_s - 1)
        for _ in replica_ids or [None]:
            total.add(own)
        use = KeyUsage(requests, 0, own.prompt_tokens, own.completion_tokens, own.busy_slot_s, requests)
        samples.append(
            Sample(
                fleet=fleet,
                started_at=ended_at - timedelta(seconds=every_s),
                ended_at=ended_at,
                ready_replica_s=every_s * len(replica_ids),
                by_replica=dict.fromkeys(replica_ids, msgspec.to_builtins(own)),
                by_key=pack(dict.fromkeys(key_ids, use)),
                **msgspec.structs.asdict(total),
            )
        )
    Sample.objects.bulk_create(samples)
    while Sample.objects.filter(rolled_up=False).exists():
        roll_up()
    return samples


class Forger:
    """Writes entries into an export's log/ with whatever key it is given, and no checks."""

    def __init__(self, folder):
        self.folder = folder

    def file(self, seq, ending):
        return self.folder / fmt.file_name(seq, ending)

    def read(self, seq, ending=fmt.ENVELOPE):
        return json.loads(self.file(seq, ending).read_bytes())

    def cut_to(self, seq):
        (self.folder / fmt.HEAD).write_text(
            f"{seq} {fmt.sha256(self.file(seq, fmt.ENVELOPE).read_bytes())}\n"
        )

    def append(self, site_key, body=None, author_signature=None, **changes):
        last, previous = (self.folder / fmt.HEAD).read_text().split()
        seq, record = int(last) + 1, self.read(1)["log"]
        body = body or fmt.encode({"kind": "novelty", "log": record, "author": {"name": "site"}})
        envelope = self.read(1) | {
            "seq": seq,
            "kind": json.loads(body)["kind"],
            "prev": previous,
            "body": fmt.sha256(body),
            "author_sig": author_signature and fmt.sha256(author_signature),
        }
        signed = fmt.encode(envelope | changes)
        self.file(seq, fmt.ENVELOPE).write_bytes(signed)
        self.file(seq, fmt.SIGNATURE).write_bytes(sshsig.sign(site_key, signed, fmt.ENTRY_NAMESPACE))
        self.file(seq, fmt.BODY).write_bytes(body)
        if author_signature:
            self.file(seq, fmt.AUTHOR_SIGNATURE).write_bytes(author_signature)
        self.cut_to(seq)
        return seq


def add_keys(count, owner=None):
    """Keys that may call every fleet. Without an owner, each has a user of its own."""
    owners = [owner] * count
    if not owner:
        owners = User.objects.bulk_create(User(username=f"user{number:04}") for number in range(count))
        Grant.objects.bulk_create(Grant(user=each, scope=Scope.INFER) for each in owners)
    return ApiKey.objects.bulk_create(
        ApiKey(id=f"fo_{number:010x}", digest=f"{number:064x}", user=each, scopes=[Scope.INFER])
        for number, each in enumerate(owners)
    )
