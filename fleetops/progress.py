"""The progress bar of long-running commands."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
BAR = "{desc} {percentage:3.0f}% |{bar:30}| {n_fmt} of {total_fmt} {unit}, {remaining} to go"


def with_progress(label: str, items: Iterable[Item], total: int, unit: str = "entries") -> Iterable[Item]:
    """Shows progress on standard error, once the work has lasted a second."""
    interval_s = 0.2 if sys.stderr.isatty() else 5
    return tqdm(items, label, total, unit=unit, bar_format=BAR, delay=1, mininterval=interval_s)
