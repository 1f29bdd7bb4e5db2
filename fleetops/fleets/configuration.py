"""What a replica of a fleet is, and how the fleet is governed. Each change is an entry."""

import re
import subprocess
from dataclasses import asdict, dataclass
from typing import Any

from fleetops.access.models import User
from fleetops.access.permissions import ADMINISTER, require
from fleetops.errors import Refusal
from fleetops.fleets.models import DAY_S, Fleet
from fleetops.record import log
from fleetops.record.models import Entry, Kind
from fleetops.record.text import checked_line, checked_text
from serving.orders import State, Task

MAX_SLOTS = 4096
MAX_GPUS = 1024
MAX_LABEL_LENGTH = 200
RANGES = {
    "queue_limit": ("--queue-limit", 0, 100_000),
    "max_wait_s": ("--max-wait", 0.1, 3600),
    "stall_s": ("--stall", 1, 3600),
    "timeout_s": ("--timeout", 1, DAY_S),
    "cycle_s": ("--cycle", 60, 31 * DAY_S),
}
CPU = "CPU"
HUB_ID = re.compile(r"(?:\w[\w-]*/)?[^/\\]+")


@dataclass(frozen=True)
class Choices:
    """None leaves a setting as it is. Each is named for its field in Fleet."""

    slots: int | None = None
    kv_cache_bytes: int | None = None
    level: str | None = None
    contact: str | None = None
    own_key_required: bool | None = None
    model_name: str | None = None
    revision: str | None = None
    device: str | None = None
    gpus: int | None = None
    policy: str | None = None
    queue_limit: int | None = None
    max_wait_s: float | None = None
    stall_s: float | None = None
    timeout_s: float | None = None
    cycle_s: float | None = None

    def apply_to(self, fleet: Fleet) -> None:
        if self.slots is not None and not 1 <= self.slots <= MAX_SLOTS:
            raise Refusal(f"A replica has from 1 to {MAX_SLOTS} slots, not {self.slots}.")
        if self.gpus is not None and not 0 <= self.gpus <= MAX_GPUS:
            raise Refusal(f"A replica has from 0 to {MAX_GPUS} GPUs, not {self.gpus}.")
        for name, (flag, least, most) in RANGES.items():
            if (given := getattr(self, name)) is not None and not least <= given <= most:
                unit = " s" if name.endswith("_s") else ""
                raise Refusal(f"{flag} goes from {least:,} to {most:,}{unit}, not {given:,g}{unit}.")
        if not fleet.urls and {self.model_name, self.revision, self.device, self.gpus} != {None}:
            raise Refusal(
                "--model-name, --revision, --device and --gpus describe servers given with --url. "
                "The built-in engine finds its own."
            )
        if self.kv_cache_bytes and (fleet.urls or fleet.task != Task.GENERATE):
            raise Refusal("--kv-cache is for the built-in engine, when it generates.")
        for name, value in asdict(self).items():
            if isinstance(value, str):
                value = checked_line(value, f"The {name.replace('_', ' ')}", MAX_LABEL_LENGTH)
            if value is not None:
                setattr(fleet, name, value)


def configure(actor: User, fleet: Fleet, choices: Choices, why: str = "") -> Entry:
    require(actor, ADMINISTER)
    with log.appending():
        fleet.refresh_from_db()
        before = _published(fleet)
        choices.apply_to(fleet)
        if _published(fleet) == before:
            raise Refusal(f"That changes nothing in {fleet}. `fleet set --help` lists what can be set.")
        return log_configuration(fleet, actor, why and checked_text(why, "The reason"), before)


def log_configuration(
    fleet: Fleet, author: User | None, why: str = "", before: dict[str, Any] | None = None
) -> Entry:
    """Saves the fleet with its new entry. Call it while appending."""
    now = _published(fleet)
    details = {
        **now,
        "changed": [field for field in now if before and now[field] != before[field]],
        "replaces": fleet.configuration.digest if before else None,
    }
    fleet.configuration = log.append(fleet.draft(Kind.CONFIGURATION, details, author=author, text=why))
    fleet.save()
    return fleet.configuration


def expect_local_device(fleet: Fleet) -> None:
    """Asks the driver, since only a replica imports torch. `note_what_runs` puts a wrong guess right."""
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        names = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        names = ""
    _put_on(fleet, names.strip().partition("\n")[0] or CPU)


def note_what_runs(fleet: Fleet) -> None:
    """Logs what only replicas can tell: the built-in engine's device, or an outside server's model."""
    ready = fleet.replicas.live().filter(state=State.READY)
    reported = set(ready.values_list("served_model" if fleet.urls else "device", flat=True)) - {""}

    def is_news() -> bool:
        stated = fleet.model_name or fleet.upstream_model if fleet.urls else fleet.device in reported
        return bool(reported and not stated)

    if not is_news():
        return
    with log.appending():
        fleet.refresh_from_db()
        if is_news():
            before = _published(fleet)
            if fleet.urls:
                fleet.model_name = "".join(filter(str.isprintable, min(reported))) or "unnamed"
            else:
                _put_on(fleet, min(reported))
            log_configuration(fleet, None, "As its replicas report.", before)


def _put_on(fleet: Fleet, device: str) -> None:
    fleet.device, fleet.gpus = device, int(device != CPU)


def _published(fleet: Fleet) -> dict[str, Any]:
    model = fleet.model or fleet.model_name or fleet.upstream_model
    # Of a path or an address, only the last part, which is the model's name.
    path = re.sub(r"^\w+://[^/]*|[?#].*", "", model)
    name = path if HUB_ID.fullmatch(path) else re.split(r"[/\\]", path.rstrip("/\\"))[-1]
    return {
        "model": name[:MAX_LABEL_LENGTH] or None,
        "revision": fleet.revision or None,
        "engine": "external" if fleet.urls else "built-in",
        "task": fleet.task,
        "device": fleet.device or None,
        "gpus": fleet.gpus,
        "slots": fleet.slots,
        "kv_cache_bytes": fleet.kv_cache_bytes or None,
        "contact": fleet.contact,
        "level": str(fleet.level),
        "own_key_required": fleet.own_key_required,
        "policy": fleet.policy,
        **{name: _plain(getattr(fleet, name)) for name in RANGES},
    }


def _plain(number: float) -> float:
    """120 whether it comes from a default or from the database."""
    return int(number) if number == int(number) else number
