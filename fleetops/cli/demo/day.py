"""A made-up day of requests: a quiet night, one busy spell, and a long quiet evening."""

import csv
from pathlib import Path

import numpy as np

# Through the day, from 0 to 1: requests a second.
SHAPE = {0: 1, 0.12: 1, 0.3: 13, 0.42: 13, 0.52: 1, 1: 1}
PROMPT_TOKENS, OUTPUT_TOKENS = (50, 400), (15, 45)


def write_days(path: Path, day_s: float, days: int, seed: int) -> None:
    chance, seconds = np.random.default_rng(seed), np.arange(round(day_s * days))
    counts = chance.poisson(np.interp(seconds % day_s / day_s, list(SHAPE), list(SHAPE.values())))
    times_s = np.sort(np.repeat(seconds, counts) + chance.random(counts.sum())).round(3)
    lengths = (chance.integers(*each, len(times_s)) for each in (PROMPT_TOKENS, OUTPUT_TOKENS))
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["time_s", "prompt_tokens", "output_tokens"])
        writer.writerows(zip(times_s, *lengths, strict=True))
