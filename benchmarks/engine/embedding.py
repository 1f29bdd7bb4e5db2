"""Embedding throughput: single texts over HTTP, against sentence-transformers given the same in batches."""

import random
from functools import partial
from statistics import median

from benchmarks.engine.options import EMBEDDER, Options
from benchmarks.engine.servers import Endpoint, on_cores, send, site, text_of
from benchmarks.engine.trials import alternate, median_ratio, memory_mib, runner
from benchmarks.report import Row, Table, at_least
from serving.weights import Task, folder_of, obtain

CLIENTS = 32
BATCHES = 16
# With one length, the peer pads nothing.
WORDS = {"8 to 64 words": (8, 64), "16 words": (16, 16)}


def measure(options: Options) -> Table:
    folder, rng = folder_of(obtain(EMBEDDER, Task.EMBED)), random.Random(0)
    rows: list[Row] = []
    targets = []
    with (
        site(folder, options.cores[:1], "--task", "embed") as endpoint,
        runner("Sentences", folder, options.cores[0]) as peer,
        on_cores(options.cores[1:]),
    ):
        for label, span in WORDS.items():
            batches = [[text_of(rng.randint(*span), rng) for _ in range(CLIENTS)] for _ in range(BATCHES)]
            trials = {
                "fleetops": partial(_rate, endpoint, [text for texts in batches for text in texts]),
                "sentence-transformers": partial(peer.ask, "embed", batches),
            }
            alternate(trials, 1)
            rates = alternate(trials, options.rounds)
            rows.append({"texts a second": label} | {name: median(each) for name, each in rates.items()})
            targets.append(
                at_least(f"{label}, over sentence-transformers", median_ratio(*rates.values()), 0.9)
            )
        peaks = f"Peak MiB: fleetops {memory_mib(endpoint.pids[0]):.0f}, the peer {memory_mib(peer.pid):.0f}."
    return Table(
        f"{CLIENTS} clients; each has one core. Medians of {options.rounds} rounds.", rows, targets, [peaks]
    )


def _rate(endpoint: Endpoint, texts: list[str]) -> float:
    bodies = [{"input": text, "encoding_format": "base64"} for text in texts]
    return len(texts) / send(endpoint, "/embeddings", bodies, CLIENTS)[1]
