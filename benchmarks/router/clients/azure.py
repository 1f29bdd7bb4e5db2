"""Reads requests from Azure's LLM inference trace."""

import csv
from datetime import datetime
from pathlib import Path

from benchmarks.router.clients.calls import Request


def read(path: Path, share: float, compression: float) -> list[Request]:
    """Returns the first `share` of the trace's time, arriving `compression` times as fast."""
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    moments = [datetime.fromisoformat(row["TIMESTAMP"]) for row in rows]
    arrivals_s = [(moment - moments[0]).total_seconds() for moment in moments]
    return [
        Request(serial, arrival_s / compression, int(row["ContextTokens"]), int(row["GeneratedTokens"]))
        for serial, (row, arrival_s) in enumerate(zip(rows, arrivals_s, strict=True))
        if arrival_s <= share * arrivals_s[-1]
    ]
