"""The keys that external servers demand. They are kept apart from the configuration, which is published."""

import re
from collections.abc import Sequence

from fleetops.errors import Refusal
from fleetops.fleets.models import Fleet, Replica
from serving.protocol.messages import ReplicaState

MAX_KEY_LENGTH = 8192


def keys_by_url(fleet: Fleet, keys: Sequence[str]) -> dict[str, str]:
    """Checks the given keys: one for all of the fleet's servers, or one for each in their order."""
    if not keys:
        return {}
    if not (urls := fleet.backend.server_urls):
        raise Refusal("An upstream key is for servers given with --url. A launched replica is given its own.")
    if len(keys) not in (1, len(urls)):
        raise Refusal(f"There are {len(keys)} keys for {len(urls)} URLs. Give one for all, or one for each.")
    stripped = [key.strip() for key in keys]
    # It goes into a header. The message must not repeat it.
    if not all(re.fullmatch(f"[!-~]{{1,{MAX_KEY_LENGTH}}}", key) for key in stripped):
        raise Refusal(
            "An upstream key's file must hold the key alone: "
            f"one word, of up to {MAX_KEY_LENGTH:,} ASCII characters."
        )
    return dict(zip(urls, stripped * len(urls), strict=False))


def keys_carried_over(fleet: Fleet, earlier: Fleet, live: Sequence[Replica]) -> dict[str, str]:
    """The keys after a change that gives none: a known server's own, and for a new one a shared key."""
    in_use = keys_in_use(earlier, live)
    known = {each.url: in_use.get(each.id) for each in live if not each.is_launched}
    for version in (earlier.known_good(), earlier):
        known |= {url: version.upstream_keys.get(url) for url in version.backend.server_urls}
    distinct = set(earlier.upstream_keys.values())
    shared = distinct.pop() if len(distinct) == 1 else None
    return {url: key for url in fleet.backend.server_urls if (key := known.get(url, shared))}


def share_keys(fleet: Fleet, working: Fleet) -> None:
    """Gives `working` the fleet's keys for the servers that both list."""
    keys = {
        url: (fleet if url in fleet.backend.server_urls else working).upstream_keys.get(url)
        for url in working.backend.server_urls
    }
    working.upstream_keys = {url: key for url, key in keys.items() if key}


def keys_in_use(fleet: Fleet, live: Sequence[Replica]) -> dict[str, str]:
    """Each replica's key. A server that the fleet no longer lists keeps its key until it has drained."""
    external = [each for each in live if not each.is_launched and each.state != ReplicaState.STOPPED]
    keys = {each.id: fleet.replica_keys.get(each.id) for each in external}
    for version in (fleet.known_good(), fleet) if external and not fleet.removed_at else ():
        digest = version.replica_spec.digest
        own = (each for each in external if each.digest == digest and each.url in version.backend.server_urls)
        keys |= {each.id: version.upstream_keys.get(each.url) for each in own}
    return {replica_id: key for replica_id, key in keys.items() if key}


def store_keys_in_use(fleet: Fleet, live: Sequence[Replica]) -> None:
    if (keys := keys_in_use(fleet, live)) != fleet.replica_keys:
        fleet.replica_keys = keys
        fleet.save(update_fields=["replica_keys"])
