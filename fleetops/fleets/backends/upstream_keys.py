"""The keys that a fleet's servers demand. They are no part of its configuration, which is published."""

import re
from collections.abc import Sequence

from fleetops.errors import Refusal
from fleetops.fleets.backends.replica_spec import replica_spec_of
from fleetops.fleets.models import Fleet, Replica
from serving.protocol.messages import ReplicaState

MAX_KEY_LENGTH = 8192


def keys_by_url(fleet: Fleet, keys: Sequence[str]) -> dict[str, str]:
    """One key for all of the fleet's servers, or one for each, in their order."""
    if not keys:
        return {}
    if not fleet.urls:
        raise Refusal("An upstream key is for servers given with --url. A launched replica is given its own.")
    if len(keys) not in (1, len(fleet.urls)):
        raise Refusal(
            f"There are {len(keys)} keys for {len(fleet.urls)} URLs. Give one for all, or one for each."
        )
    stripped = [key.strip() for key in keys]
    # It goes into a header. The message must not repeat it.
    if not all(re.fullmatch(f"[!-~]{{1,{MAX_KEY_LENGTH}}}", key) for key in stripped):
        raise Refusal(
            "An upstream key's file must hold the key alone: "
            f"one word, of up to {MAX_KEY_LENGTH:,} ASCII characters."
        )
    return dict(zip(fleet.urls, stripped * len(fleet.urls), strict=False))


def keys_carried_over(fleet: Fleet, earlier: Fleet, live: Sequence[Replica]) -> dict[str, str]:
    """For a change that gives no key. A known server keeps what it had, and a new one gets a shared key."""
    in_use = keys_in_use(earlier, live)
    known = {each.url: in_use.get(each.id) for each in live if each.is_listed}
    for kind in (earlier.as_before(), earlier):
        known |= {url: kind.upstream_keys.get(url) for url in kind.urls}
    distinct = set(earlier.upstream_keys.values())
    shared = distinct.pop() if len(distinct) == 1 else None
    return {url: key for url in fleet.urls if (key := known.get(url, shared))}


def share_keys(fleet: Fleet, working: Fleet) -> None:
    """Gives `working` the fleet's keys for the servers that both list."""
    keys = {url: (fleet if url in fleet.urls else working).upstream_keys.get(url) for url in working.urls}
    working.upstream_keys = {url: key for url, key in keys.items() if key}


def keys_in_use(fleet: Fleet, live: Sequence[Replica]) -> dict[str, str]:
    """By replica. One that the fleet no longer lists keeps its last key until it has stopped."""
    listed = [each for each in live if each.is_listed and each.state != ReplicaState.STOPPED]
    keys = {each.id: fleet.replica_keys.get(each.id) for each in listed}
    for kind in (fleet.as_before(), fleet) if listed and not fleet.removed_at else ():
        digest = replica_spec_of(kind).digest
        own = (each for each in listed if each.digest == digest and each.url in kind.urls)
        keys |= {each.id: kind.upstream_keys.get(each.url) for each in own}
    return {replica_id: key for replica_id, key in keys.items() if key}


def store_keys_in_use(fleet: Fleet, live: Sequence[Replica]) -> None:
    if (keys := keys_in_use(fleet, live)) != fleet.replica_keys:
        fleet.replica_keys = keys
        fleet.save(update_fields=["replica_keys"])
