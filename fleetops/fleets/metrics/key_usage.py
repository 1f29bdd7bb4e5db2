"""Packs the usage of each API key, and rolls it up at a cost that follows the traffic.

A day's rollup can name every key, so it is too large to rewrite with each sample. New usage is kept as the
`PendingUsage` of its minute. When a period ends, its pending usage moves into its rollup, and into the
pending usage of the next longer period. So a period's usage is its rollup plus all that is pending within it.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import msgspec
from django.db.models import Q, QuerySet
from django.utils import timezone

from fleetops.fleets.models import PendingUsage, Rollup, UnroutedRollup
from serving.router.metrics.meter import KeyUsage

UsageByKey = dict[str, KeyUsage]
# A fleet's id, which is None for unrouted requests, and a Unix time.
Period = tuple[str | None, int]
# Stands for all the keys that a reader did not ask for.
OTHER_KEYS = "other"
# Fewer keys are stored as a MessagePack map. This many are smaller as compressed columns.
COMPRESSED_FROM = 8
# No MessagePack map begins with this.
ZLIB_HEADER = b"\x78"

_encode = msgspec.msgpack.encode
_decode_map = msgspec.msgpack.Decoder(UsageByKey).decode


def add_usage(usage: UsageByKey, more: UsageByKey) -> None:
    for key_id, own in more.items():
        (usage.get(key_id) or usage.setdefault(key_id, KeyUsage())).add(own)


def pack(usage: UsageByKey) -> bytes:
    return _encode(usage) if len(usage) < COMPRESSED_FROM else zlib.compress(_encode(_columns(usage)), 1)


def unpack(packed: bytes | memoryview, only: Collection[str] | None = None) -> UsageByKey:
    """Given `only`, it sums the rest as OTHER_KEYS, which is much quicker than listing them."""
    if packed[:1] == ZLIB_HEADER:
        columns = msgspec.msgpack.decode(zlib.decompress(packed))
    elif only is None:
        return _decode_map(packed)
    else:
        columns = _columns(_decode_map(packed))
    ids = columns.pop("id")
    if only is None:
        # A count that is newer than the row is zero.
        values = (columns.get(name, [0] * len(ids)) for name in KeyUsage.__struct_fields__)
        return dict(zip(ids, map(KeyUsage, *values), strict=True))
    usage = {}
    for key_id in set(only).intersection(ids):
        ids.pop(index := ids.index(key_id))
        usage[key_id] = KeyUsage(**{name: column.pop(index) for name, column in columns.items()})
    errors = Counter[str]()
    for each in filter(None, columns.pop("errors")):
        errors.update(each)
    sums = {name: sum(column) for name, column in columns.items()}
    return usage | {OTHER_KEYS: KeyUsage(**sums, errors=dict(errors))}


def roll_up(additions: Iterable[tuple[Period, UsageByKey]], steps_s: Sequence[int]) -> None:
    """Adds new usage, and moves that of the periods that have ended. Call it in a transaction."""
    now = timezone.now().timestamp()
    pending = list(PendingUsage.objects.values_list("id", "step_s", "fleet", "start"))
    for step_s in steps_s:
        changed = defaultdict[Period, UsageByKey](dict)
        for (fleet_id, at), more in additions:
            if more:
                add_usage(changed[fleet_id, at // step_s * step_s], more)
        ids = [
            id_
            for id_, own_step_s, fleet_id, start in pending
            if own_step_s == step_s and ((fleet_id, start) in changed or start + step_s <= now)
        ]
        for row in (rows := PendingUsage.objects.filter(id__in=ids)):
            changed[row.fleet_id, row.start] = _sum(row.by_key, changed[row.fleet_id, row.start])
        if ids:
            rows.delete()
        ended = {period: changed.pop(period) for period in list(changed) if period[1] + step_s <= now}
        PendingUsage.objects.bulk_create(
            PendingUsage(fleet_id=fleet_id, step_s=step_s, start=start, by_key=pack(usage))
            for (fleet_id, start), usage in changed.items()
        )
        for (fleet_id, start), usage in ended.items():
            add_to_rollup(fleet_id, step_s, start, usage)
        additions = ended.items()


def add_to_rollup(fleet_id: str | None, step_s: int, start: int, usage: UsageByKey) -> None:
    rows = Rollup.objects.filter(fleet=fleet_id) if fleet_id else UnroutedRollup.objects.all()
    rows = rows.filter(step_s=step_s, start=start)
    if stored := list(rows.values_list("by_key", flat=True)):
        rows.update(by_key=pack(_sum(stored[0], usage)))
    elif not fleet_id:
        # A fleet's rollup is created with its totals, and is missing only if it has expired.
        UnroutedRollup.objects.create(step_s=step_s, start=start, by_key=pack(usage))


def read(
    fleet_ids: Collection[str] | None, step_s: int, since: float, until: float
) -> Iterator[tuple[str, int, bytes]]:
    """Yields the fleet, start and packed usage of the parts of one step's rollups. None means unrouted."""
    period, columns = Q(start__gte=since, start__lt=until), ["start", "by_key"]
    pending = PendingUsage.objects.filter(period, step_s__lte=step_s)
    rollups: QuerySet[Any]
    if fleet_ids is None:
        rollups, pending = UnroutedRollup.objects.all(), pending.filter(fleet=None)
    else:
        rollups, pending = Rollup.objects.filter(fleet__in=fleet_ids), pending.filter(fleet__in=fleet_ids)
        columns.append("fleet")
    # One query, so that usage which moves meanwhile is counted once.
    rows = rollups.filter(period, step_s=step_s).values_list(*columns)
    for start, packed, *fleet in rows.union(pending.values_list(*columns), all=True):
        yield fleet[0] if fleet else "", start // step_s * step_s, packed


def _sum(packed: bytes | memoryview, more: UsageByKey) -> UsageByKey:
    add_usage(usage := unpack(packed), more)
    return usage


def _columns(usage: UsageByKey) -> dict[str, list[Any]]:
    columns = {name: list(map(attrgetter(name), usage.values())) for name in KeyUsage.__struct_fields__}
    return {"id": list(usage), **columns}
