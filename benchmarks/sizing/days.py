"""Days of single requests, synthesized from a published rate curve and Azure's token counts."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fleetops.sizing.importers import Hints, read_traffic
from fleetops.sizing.traffic.trace import Requests, Trace, arrival_times

LOG = "azure-2023-conversation-requests.csv"
CURVES = {
    "Azure day": "azure-2024-conversation-day-per-minute.csv",
    "DeepSeek-R1 day": "servegen-deepseek-r1-day.csv",
}


def azure_log(traces: Path) -> Trace:
    return read_traffic([traces / LOG], Hints())


def synthesized(traces: Path, curve: str, requests: int) -> Trace:
    day = read_traffic([traces / CURVES[curve]], Hints())
    times_s, _ = arrival_times(day, 0, day.span_s, scale=requests / day.total)
    known = azure_log(traces).requests
    like = known.pick(np.random.default_rng(0).integers(len(known), size=len(times_s)))
    return as_log(replace(like, arrived_s=times_s), day.span_s)


def as_log(requests: Requests, span_s: float) -> Trace:
    counts = np.bincount(requests.arrived_s.astype(np.intp), minlength=int(span_s)).astype(float)
    return Trace(0, 1, counts, dated=False, requests=requests, complete=True)


def write_log(trace: Trace, path: Path) -> None:
    requests = trace.requests
    columns = np.column_stack([requests.arrived_s, requests.prompt_tokens, requests.output_tokens])
    header = "time_s,prompt_tokens,output_tokens"
    np.savetxt(path, columns, "%.3f,%d,%d", header=header, comments="")
