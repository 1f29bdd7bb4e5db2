"""Adding, finding and removing fleets."""

import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from fleetops.access.models import User
from fleetops.access.permissions import ADMINISTER, require
from fleetops.errors import Refusal
from fleetops.fleets.configuration import Choices, expect_local_device, log_configuration
from fleetops.fleets.decisions import Proposal, Sign, decide, draft_decision, log_decision, signed
from fleetops.fleets.models import ENCODING_SLOTS, NAME_PATTERN, Decision, Fleet
from fleetops.fleets.upstream_keys import keys_by_url
from fleetops.record import log
from fleetops.record.text import checked_line
from serving.orders import Task
from serving.weights import obtain


def fleet_named(name: str) -> Fleet:
    if (fleet := Fleet.objects.live().last_named(name)) is None:
        raise Refusal(f"There is no fleet {name!r}. See `fleet list`.")
    return fleet


def add_fleet(
    author: User,
    name: str,
    first: Proposal,
    *,
    model: str = "",
    urls: Sequence[str] = (),
    upstream_model: str = "",
    upstream_keys: Sequence[str] = (),
    task: Task = Task.GENERATE,
    trust_remote_code: bool = False,
    choices: Choices | None = None,
    sign: Sign | None = None,
) -> Fleet:
    """Everything else is checked before the model is downloaded, and nothing is stored until after."""
    require(author, ADMINISTER)
    _check_name(name)
    if upstream_model and not urls:
        raise Refusal("--upstream-model names the model on another server, so it goes with --url.")
    if trust_remote_code and urls:
        raise Refusal("--trust-remote-code is for the built-in engine, so it goes with --model.")
    fleet = Fleet(name=name, urls=_checked_urls(urls), task=task.value, contact=author.username)
    if task != Task.GENERATE and not urls:
        fleet.slots = ENCODING_SLOTS
    fleet.upstream_keys = keys_by_url(fleet, upstream_keys)
    fleet.upstream_model = upstream_model and checked_line(upstream_model, "The upstream model", 1000)
    (choices or Choices()).apply_to(fleet)
    if fleet.own_key_required and not sign:
        raise Refusal("The fleet's first decision must be signed too. Add --key FILE.")
    _first_draft(author, fleet, first)
    if not urls:
        source = obtain(model, task, trust_remote_code=trust_remote_code)
        fleet.model, fleet.revision, fleet.trust_remote_code = (
            source.location,
            source.revision,
            trust_remote_code,
        )
        expect_local_device(fleet)
    draft = signed(_first_draft(author, fleet, first), sign) if sign else None
    with log.appending():
        _check_name(name)
        draft = draft or _first_draft(author, fleet, first)
        log_configuration(fleet, author)
        log_decision(author, fleet, draft)
    return fleet


def remove_fleet(author: User, fleet: Fleet, why: str, sign: Sign | None = None) -> Decision:
    """A last decision, of no replicas. The fleet's entries stay, and its name is free again."""
    require(author, ADMINISTER)
    return decide(author, fleet, Proposal(0, why, removes=True), sign=sign)


def _first_draft(author: User, fleet: Fleet, first: Proposal) -> log.Draft:
    # It cites the configuration, which will be the next entry. If another comes first, logging refuses it.
    fleet.configuration_id = log.head().seq + 1
    return draft_decision(author, fleet, first)


def _check_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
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
