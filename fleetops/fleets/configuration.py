"""Changing what a fleet runs and how it is governed, and what the entry for each change publishes."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from django.utils import timezone

from fleetops.access.models import User
from fleetops.access.permissions import ADMINISTER, require
from fleetops.errors import Refusal
from fleetops.fleets.backends.replica_spec import replica_spec_of
from fleetops.fleets.backends.source import CPU, FleetSource
from fleetops.fleets.backends.upstream_keys import keys_by_url, keys_carried_over, keys_in_use, share_keys
from fleetops.fleets.controller.wakeups import nudge_on_commit
from fleetops.fleets.models import UPDATED_FIELDS, Alert, Fleet, Replica
from fleetops.fleets.settings import MAX_LABEL_LENGTH, NOT_WHEN_OBSERVED, RANGES, FleetSettings
from fleetops.record import log
from fleetops.record.models import Entry, Kind
from fleetops.record.text import checked_text
from serving.protocol.messages import ReplicaState

# They can name paths, hosts and secrets, so an entry says only that they have changed, in these words.
UNPUBLISHED = {
    "model": "model",
    "model_stamp": "model",
    "upstream_model": "model",
    "command": "command",
    "urls": "servers",
}
# Among what has changed, when the site puts a fleet back as it was.
UNDOING = "undone"
HUB_ID = re.compile(r"(?:\w[\w-]*/)?[^/\\]+")


def configure(
    actor: User,
    fleet: Fleet,
    choices: FleetSettings,
    why: str = "",
    source: FleetSource | None = None,
    upstream_keys: Sequence[str] | None = None,
) -> Entry | None:
    """Logs nothing, and returns None, if only the upstream keys are set."""
    require(actor, ADMINISTER)
    source, why = source or FleetSource(), why and checked_text(why, "The reason")
    # Tried on a copy, so that a mistake costs no download, and the download holds no lock.
    trial = Fleet.objects.get(id=fleet.id)
    source.apply_to(trial)
    choices.apply_to(trial)
    keys_by_url(trial, upstream_keys or ())
    fetched = source.fetch(trial)
    with log.appending():
        fleet.refresh_from_db()
        if fleet.removed_at:
            raise Refusal(f"The fleet {fleet} has been removed. Add it again to change it.")
        before, working = published(fleet), fleet.as_before()
        earlier = copy.copy(fleet)
        source.apply_to(fleet)
        choices.apply_to(fleet)
        vars(fleet).update(fetched)
        _set_keys(fleet, earlier, working, upstream_keys)
        unpublished = [name for name in UNPUBLISHED if getattr(fleet, name) != getattr(earlier, name)]
        is_news = published(fleet) != before or bool(unpublished)
        if not is_news and upstream_keys is None:
            raise Refusal(f"That changes nothing in {fleet}. `fleet set --help` lists what can be set.")
        _check_urls_suffice(fleet)
        fleet.alerts.pop(Alert.UPDATE_UNDONE, None)
        if fleet.observed:
            fleet.alerts.pop(Alert.STEP_FAILED, None)
        else:
            fleet.alerts.pop(Alert.CANNOT_POLL, None)
            fleet.alerts.pop(Alert.SIZE_DIFFERS, None)
        if any(getattr(fleet, name) != getattr(earlier, name) for name in UPDATED_FIELDS):
            _put_on_trial(fleet, working)
        if not is_news:
            fleet.save()
            nudge_on_commit()
            return None
        return log_configuration(fleet, actor, why, before, [UNPUBLISHED[name] for name in unpublished])


def _set_keys(fleet: Fleet, earlier: Fleet, working: Fleet, given: Sequence[str] | None) -> None:
    live = list(fleet.replicas.live())
    fleet.replica_keys = keys_in_use(earlier, live)
    if given is None:
        fleet.upstream_keys = keys_carried_over(fleet, earlier, live)
        return
    fleet.upstream_keys = keys_by_url(fleet, given)
    # Keys that come with an update are undone with it. Others must outlast the undoing of an earlier one.
    if replica_spec_of(fleet).digest == replica_spec_of(earlier).digest:
        share_keys(fleet, working)


def _check_urls_suffice(fleet: Fleet) -> None:
    # Not only those that are due: a cancellation could bring any of these into force.
    for decision in fleet.timeline().possible:
        if 0 < len(fleet.urls) < decision.ceiling:
            raise Refusal(
                f"Entry {decision.entry_id} asks for up to {decision.ceiling} replicas, and that leaves "
                f"{len(fleet.urls)} listed. Decide on fewer first."
            )


def _put_on_trial(fleet: Fleet, working: Fleet) -> None:
    digest = replica_spec_of(working).digest
    has_worked = fleet.replicas.filter(digest=digest).exclude(ready_at=None).exists()
    on_trial = has_worked and replica_spec_of(fleet).digest != digest
    fleet.previous = {name: getattr(working, name) for name in UPDATED_FIELDS} if on_trial else None
    fleet.updated_at = timezone.now()


def log_configuration(
    fleet: Fleet,
    author: User | None,
    why: str = "",
    before: dict[str, Any] | None = None,
    also_changed: Sequence[str] = (),
) -> Entry:
    """Saves the fleet with its new entry. Call it while appending."""
    now = published(fleet)
    changed = [field for field in now if before and now[field] != before[field]]
    details = {
        **now,
        "changed": list(dict.fromkeys([*changed, *also_changed])),
        "replaces": fleet.configuration.digest if before else None,
    }
    fleet.configuration = log.append(fleet.draft(Kind.CONFIGURATION, details, author=author, text=why))
    fleet.save()
    nudge_on_commit()
    return fleet.configuration


def note_what_runs(fleet: Fleet, live: Sequence[Replica]) -> None:
    """Logs what only replicas can tell: their device, or another engine's model."""
    if not _news(fleet, live):
        return
    with log.appending():
        fleet.refresh_from_db()
        if news := _news(fleet, live):
            before, working = published(fleet), fleet.as_before()
            vars(fleet).update(news)
            _put_on_trial(fleet, working)
            log_configuration(fleet, None, "As its replicas report.", before)


def _news(fleet: Fleet, live: Sequence[Replica]) -> dict[str, Any]:
    digest, news = replica_spec_of(fleet).digest, dict[str, Any]()
    ready = [each for each in live if each.state == ReplicaState.READY and each.digest == digest]
    models = {each.served_model for each in ready} - {""}
    if models and not (fleet.model or fleet.model_name or fleet.upstream_model):
        news["model_name"] = "".join(filter(str.isprintable, min(models))) or "unnamed"
    devices = {each.device for each in ready} - {""}
    if devices and not fleet.urls and not (fleet.device in devices if fleet.model else fleet.device):
        news["device"] = min(devices)
        # Its torch was built without CUDA, so the GPU is better left to others.
        if fleet.model and devices == {CPU}:
            news["gpus"] = 0
    return news


def published(fleet: Fleet) -> dict[str, Any]:
    model = fleet.model or fleet.model_name or fleet.upstream_model
    # Of a path or an address, only the last part, which is the model's name.
    path = re.sub(r"^\w+://[^/]*|[?#].*", "", model)
    name = path if HUB_ID.fullmatch(path) else re.split(r"[/\\]", path.rstrip("/\\"))[-1]
    engine = "external" if fleet.urls else "command" if fleet.command else "built-in"
    return {
        "model": name[:MAX_LABEL_LENGTH] or None,
        "revision": fleet.revision or None,
        "engine": "observed" if fleet.observed else engine,
        "task": fleet.task,
        "device": fleet.device or None,
        "gpus": fleet.gpus,
        "slots": fleet.slots,
        "kv_cache_bytes": fleet.kv_cache_bytes or None,
        "memory_bytes": fleet.memory_bytes or None,
        "standby": bool(fleet.model and fleet.standby),
        "trust_remote_code": fleet.trust_remote_code,
        "roll": str(fleet.roll),
        "contact": fleet.contact,
        "level": str(fleet.level),
        "own_key_required": fleet.own_key_required,
        "policy": fleet.policy,
        "time_zone": fleet.time_zone,
        **{name: _plain(getattr(fleet, name)) for name in RANGES},
        **dict.fromkeys(NOT_WHEN_OBSERVED if fleet.observed else ()),
    }


def _plain(number: float) -> float:
    """120 whether it comes from a default or from the database."""
    return int(number) if number == int(number) else number
