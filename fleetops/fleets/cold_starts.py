from statistics import median

from fleetops.fleets.models import Fleet
from fleetops.record import log
from fleetops.record.models import Kind
from serving.orders import State


def publish_first_cold_start(fleet: Fleet) -> None:
    """One entry for a fleet's first starts together, never one for each start."""
    entries = log.published().filter(kind=Kind.COLD_START, body__fleet_id=fleet.id)
    if entries.exists() or fleet.replicas.live().filter(state=State.STARTING).exists():
        return
    measured = list(fleet.replicas.exclude(cold_start_s=None).values_list("cold_start_s", "device"))
    seconds = [round(cold_start_s, 2) for cold_start_s, _ in measured if cold_start_s is not None]
    if not seconds:
        return
    details = {
        "figures": {
            "source": "measured",
            "count": len(seconds),
            "failed": fleet.replicas.filter(failed=True, cold_start_s=None).count(),
            "min_s": min(seconds),
            "median_s": round(median(seconds), 2),
            "max_s": max(seconds),
        },
        "devices": sorted({device for _, device in measured}),
        "cites": [fleet.configuration_id],
    }
    with log.appending():
        if not entries.exists():
            log.append(Kind.COLD_START, details, fleet=fleet.reference)
