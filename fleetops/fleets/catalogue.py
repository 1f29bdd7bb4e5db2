"""Adding, finding and removing fleets."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any
from urllib.parse import urlsplit

from django.utils import timezone

from fleetops.access.models import User
from fleetops.access.permissions import ADMINISTER, require
from fleetops.errors import Refusal
from fleetops.fleets.decisions import Proposal, decide
from fleetops.fleets.models import Decision, Fleet
from fleetops.record import log
from fleetops.record.models import Kind
from serving.weights import obtain

DEFAULT_SLOTS = 8
MAX_SLOTS = 4096
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,63}")


def fleet_named(name: str) -> Fleet:
    try:
        return Fleet.objects.live().get(name=name)
    except Fleet.DoesNotExist:
        raise Refusal(f"There is no fleet {name!r}. See `fleet list`.") from None


def add_fleet(
    author: User,
    name: str,
    first: Proposal,
    *,
    model: str = "",
    urls: Sequence[str] = (),
    upstream_model: str = "",
    slots: int = DEFAULT_SLOTS,
) -> Fleet:
    """Everything else is checked before the model is downloaded, and nothing is stored until after."""
    require(author, ADMINISTER)
    _check_name(name)
    if not 1 <= slots <= MAX_SLOTS:
        raise Refusal(f"A replica has from 1 to {MAX_SLOTS} slots, not {slots}.")
    if upstream_model and not urls:
        raise Refusal("--upstream-model names the model on another server, so it goes with --url.")
    fleet = Fleet(name=name, slots=slots, urls=_checked_urls(urls), upstream_model=upstream_model)
    first.check(len(urls))
    if not urls:
        source = obtain(model)
        fleet.model, fleet.revision = source.location, source.revision
    with log.appending():
        _check_name(name)
        fleet.configuration = log.append(
            Kind.CONFIGURATION, _public_configuration(fleet), author=author, fleet=fleet.reference
        )
        fleet.save(force_insert=True)
        decide(author, fleet, first)
    return fleet


def remove_fleet(author: User, fleet: Fleet, why: str) -> Decision:
    """A last decision, of no replicas. The fleet's entries stay, and its name is free again."""
    require(author, ADMINISTER)
    with log.appending():
        decision = decide(author, fleet, Proposal(0, why))
        fleet.removed_at = timezone.now()
        fleet.save()
    return decision


def _public_configuration(fleet: Fleet) -> dict[str, Any]:
    """Addresses and paths are never published."""
    model = fleet.model or fleet.upstream_model
    return {
        "model": (PurePath(model).name if model.startswith(("/", ".", "~")) else model) or None,
        "revision": fleet.revision or None,
        "engine": "external" if fleet.urls else "built-in",
        "task": "generate",
        "slots": fleet.slots,
    }


def _check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise Refusal(
            f"{name!r} cannot name a fleet. Use up to 64 letters, digits, '.', '_', ':' and '-', "
            "starting with a letter or digit."
        )
    if Fleet.objects.live().filter(name=name).exists():
        raise Refusal(f"There is already a fleet {name!r}. Choose another name, or remove that one.")


def _checked_urls(urls: Sequence[str]) -> list[str]:
    checked: list[str] = []
    for url in (url.strip().rstrip("/") for url in urls):
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if "@" in url:
            raise Refusal("A URL cannot hold a user name or password. Give the server's address alone.")
        if not valid or not parts.path.endswith("/v1") or re.search(r"[\s?#]", url):
            raise Refusal(f"{url!r} is not a server's base URL. Write it like http://HOST:PORT/v1.")
        if url in checked:
            raise Refusal(f"{url} is listed twice. List each server once, and use --slots for its capacity.")
        checked.append(url)
    return checked
