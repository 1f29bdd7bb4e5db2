from statistics import median

from fleetops.fleets.models import Fleet
from fleetops.record import log
from fleetops.record.figures import MAX_POINTS, Chart, Figure, Series, at_level
from fleetops.record.models import Body, Kind
from serving.orders import State


def publish_first_cold_start(fleet: Fleet) -> None:
    """One entry for a fleet's first starts together, never one for each start."""
    entries = Body.objects.filter(kind=Kind.COLD_START, fleet_id=fleet.id)
    if entries.exists() or fleet.replicas.live().filter(state=State.STARTING).exists():
        return
    started = fleet.replicas.exclude(cold_start_s=None).order_by("ordered_at")
    seconds = [round(replica.cold_start_s or 0, 2) for replica in started]
    if not seconds:
        return
    failed = fleet.replicas.filter(failed=True, cold_start_s=None).count()
    figures = [
        Figure("Median", round(median(seconds), 2), "s", "measured"),
        Figure("Slowest", max(seconds), "s", "measured"),
        Figure("Completed", len(seconds), "starts", "measured"),
        Figure("Failed", failed, "starts", "measured"),
    ]
    charted = seconds[:MAX_POINTS]
    numbers = [str(number) for number in range(1, len(charted) + 1)]
    chart = Chart(
        "Each cold start" if charted == seconds else f"The first {MAX_POINTS} cold starts",
        "s",
        "measured",
        "Start",
        numbers,
        [Series("Cold start", charted)],
        "bars",
    )
    text = "From the order to the first real answer, with the model's files already on disk."
    with log.appending():
        fleet.refresh_from_db()
        details = {
            **at_level(fleet.level, figures, [chart] if len(seconds) > 1 else []),
            "devices": sorted({replica.device for replica in started}),
            "cites": [fleet.configuration_id],
        }
        if not entries.exists():
            log.append(fleet.draft(Kind.COLD_START, details, text=text))
