"""The settings that an admin may choose for a fleet, their limits, and which fleets each suits."""

from dataclasses import asdict, dataclass
from zoneinfo import available_timezones

from fleetops.errors import Refusal
from fleetops.fleets.backends.source import CPU
from fleetops.fleets.models import DAY_S, Fleet
from fleetops.record.text import checked_line
from serving.protocol.messages import MAX_SLOTS, Task

MAX_GPUS = 1024
MAX_LABEL_LENGTH = 200
RANGES = {
    "queue_limit": ("--queue-limit", 0, 100_000),
    "max_wait_s": ("--max-wait", 0.1, 3600),
    "stall_s": ("--stall", 1, 3600),
    "timeout_s": ("--timeout", 1, DAY_S),
    "cycle_s": ("--cycle", 60, 31 * DAY_S),
    "start_timeout_s": ("--start-timeout", 1, 7 * DAY_S),
}
# For a fleet that is launched or routed here.
NOT_WHEN_OBSERVED = {
    **{name: flag for name, (flag, _, _) in RANGES.items() if name != "cycle_s"},
    "policy": "--policy",
    "kv_cache_bytes": "--kv-cache",
    "memory_bytes": "--memory",
    "standby": "--standby",
    "roll": "--roll",
}


@dataclass(frozen=True)
class FleetSettings:
    """None leaves a setting as it is. Each is named for its field in Fleet."""

    slots: int | None = None
    kv_cache_bytes: int | None = None
    level: str | None = None
    contact: str | None = None
    own_key_required: bool | None = None
    model_name: str | None = None
    device: str | None = None
    gpus: int | None = None
    policy: str | None = None
    queue_limit: int | None = None
    max_wait_s: float | None = None
    stall_s: float | None = None
    timeout_s: float | None = None
    cycle_s: float | None = None
    time_zone: str | None = None
    memory_bytes: int | None = None
    standby: bool | None = None
    start_timeout_s: float | None = None
    roll: str | None = None

    def apply_to(self, fleet: Fleet) -> None:
        if self.slots is not None and not 1 <= self.slots <= MAX_SLOTS:
            raise Refusal(f"A replica has from 1 to {MAX_SLOTS} slots, not {self.slots}.")
        if self.gpus is not None and not 0 <= self.gpus <= MAX_GPUS:
            raise Refusal(f"A replica has from 0 to {MAX_GPUS} GPUs, not {self.gpus}.")
        for name, (flag, least, most) in RANGES.items():
            if (given := getattr(self, name)) is not None and not least <= given <= most:
                unit = " s" if name.endswith("_s") else ""
                raise Refusal(f"{flag} goes from {least:,} to {most:,}{unit}, not {given:,.12g}{unit}.")
        if self.time_zone is not None and self.time_zone not in available_timezones():
            raise Refusal(f"{self.time_zone!r} is not a time zone. Write it like Europe/Berlin, or UTC.")
        self._check_that_they_suit(fleet)
        if fleet.model and self.gpus not in (None, fleet.gpus):
            fleet.device = "" if self.gpus else CPU
        for name, value in asdict(self).items():
            if isinstance(value, str):
                value = checked_line(value, f"The {name.replace('_', ' ')}", MAX_LABEL_LENGTH)
            if value is not None:
                setattr(fleet, name, value)

    def _check_that_they_suit(self, fleet: Fleet) -> None:
        for name, flag in NOT_WHEN_OBSERVED.items():
            if fleet.observed and getattr(self, name) is not None:
                raise Refusal(f"{flag} would do nothing: an observed fleet is not launched or routed here.")
        if fleet.model and {self.model_name, self.device} != {None}:
            raise Refusal(
                "--model-name and --device describe other servers. The built-in engine finds its own."
            )
        if fleet.model and (self.gpus or 0) > 1:
            raise Refusal("The built-in engine uses one GPU a replica. For more, launch vLLM with --command.")
        if self.kv_cache_bytes and (not fleet.model or fleet.task != Task.GENERATE):
            raise Refusal("--kv-cache is for the built-in engine, when it generates.")
        if self.standby and not fleet.model:
            raise Refusal("--standby is for the built-in engine.")
        if fleet.urls and (self.memory_bytes or self.start_timeout_s):
            raise Refusal("--memory and --start-timeout are for replicas that are launched, not for --url.")
