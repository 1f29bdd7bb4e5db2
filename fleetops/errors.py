from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


class Refusal(Exception):
    """Something that the user can put right. Its text is one line, with the cause and the remedy."""


def try_each(items: Iterable[Item], work: Callable[[Item], object]) -> None:
    """One that fails holds up none after it. The first fault is raised once all have been tried."""
    faults = []
    for item in items:
        try:
            work(item)
        except Exception as fault:
            faults.append(fault)
    if faults:
        raise faults[0]
