"""Says what was read: the traffic, and how each file's columns and rows were taken."""

from collections import ChainMap

import numpy as np

from fleetops.durations import describe
from fleetops.sizing.importers.hints import Detail, Kind, Moment, TrafficKind
from fleetops.sizing.importers.layout import Layout
from fleetops.sizing.importers.table import Table, listed
from fleetops.sizing.traffic.trace import Gauge, Trace

MAX_LISTED = 100
MEANINGS: dict[Kind, str] = {
    TrafficKind.COUNT: "requests per interval",
    TrafficKind.RATE: "requests a second",
    TrafficKind.PER_MINUTE: "requests a minute",
    TrafficKind.COUNTER: "a running total of requests",
    Gauge.READY: "ready replicas",
    Gauge.RUNNING: "running requests",
    Gauge.QUEUED: "queued requests",
    Gauge.KV_USE: "the KV cache's use",
    Gauge.TTFT: "time to first token",
    Gauge.ITL: "time between tokens",
    Detail.LABEL: "a label",
    Moment.QUEUED: "when it was queued",
    Moment.SCHEDULED: "the end of the wait",
    Moment.FIRST_TOKEN: "the time of the first token",
    Moment.ENDED: "the end",
}


def note_uses(table: Table, layout: Layout) -> None:
    time, moments = layout.time, {times.first: moment for moment, times in layout.moments.items()}
    for column, kind in (dict.fromkeys(layout.labels, Detail.LABEL) | layout.kinds | moments).items():
        column.used_as = MEANINGS.get(kind, kind.replace("-", " "))
    marks = ("the arrival", "the end") if layout.is_log else ("each interval's start", "each interval's end")
    for column in time.parts:
        column.used_as = marks[layout.time_ends]
    notes = {
        "Its times were taken as a spreadsheet's dates; override with --time-unit.": time.serial,
        f"Its times name no zone, and were taken as {time.zone}.": time.zone_assumed,
        "Its times have no dates, and were taken as those of one day.": time.written[0] and not time.dated,
        table.format.note: any(each.alias == "headers_s" and not each.used_as for each in table.columns),
    }
    table.notes += [note for note, applies in notes.items() if note and applies]


def summary(tables: list[Table], trace: Trace) -> list[str]:
    """Files that were read alike are described together."""
    groups: dict[tuple[str, str], list[Table]] = {}
    for table in tables:
        used: dict[str, list[str]] = {}
        for column in table.columns:
            used.setdefault(column.used_as, []).append(column.name)
        uses = "; ".join(f"{listed(names, MAX_LISTED)} as {what}" for what, names in used.items() if what)
        groups.setdefault((table.format.name, uses), []).append(table)
    formats, lines = [], []
    for (format, uses), group in groups.items():
        files = group[0].file + (f" and {len(group) - 1:,} more" if group[1:] else "")
        formats.append(f"{files} as {format}")
        unused = dict.fromkeys(each.name for table in group for each in table.columns if not each.used_as)
        own = [f"Used: {uses}.", f"Not used: {listed(list(unused), MAX_LISTED) or 'none'}."]
        own.append(f"Rows left out: {left_out(group) or 'none'}.")
        own += dict.fromkeys(note for table in group for note in table.notes)
        lines += [f"{files}: {line}" for line in own] if len(groups) > 1 else own
    if not trace.known_s:
        lines.append("If each row is a request, give --means requests.")
    return [f"Read {'; '.join(formats)}: {figures(trace)}.", *lines]


def left_out(tables: list[Table], prefix: str = "") -> str:
    parts = []
    for reason, (_, examples) in ChainMap(*(table.left_out for table in tables)).items():
        count = sum(table.left_out.get(reason, [0])[0] for table in tables)
        parts.append(f"{count:,} with {reason}" + (f" ({listed(examples)})" if examples else ""))
    return prefix + "; ".join(parts) if parts else ""


def figures(trace: Trace) -> str:
    logged_s = trace.requests.service_s[~np.isnan(trace.requests.service_s)]
    gauged_s = trace.mean(Gauge.SERVICE_TIME) or trace.mean(Gauge.LATENCY)
    service_s = logged_s.mean() if len(logged_s) else gauged_s
    service = "no service times" if service_s is None else f"a mean service time of {describe(service_s)}"
    if not trace.known_s:
        return f"no counts of requests over {describe(trace.span_s)}, and {service}"
    steps = min(len(trace.counts), max(1, round(60 / trace.step_s)))
    rate = np.convolve(np.nan_to_num(trace.counts), np.ones(steps), "valid").max() / steps / trace.step_s
    requests = "1 request" if trace.total == 1 else f"{trace.total:,.0f} requests"
    peak = f"a peak of {float(f'{rate:.3g}'):,g} a second for {describe(steps * trace.step_s)}"
    return f"{requests} over {describe(trace.span_s)}, with {peak}, and {service}"
