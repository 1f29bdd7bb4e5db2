"""The exception for errors that a user can fix, and a loop that survives errors."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


class Refusal(Exception):
    """An error that the user can fix. Its message is one line that gives the cause and the remedy."""


def try_each(items: Iterable[Item], work: Callable[[Item], object]) -> None:
    """Calls `work` on every item, even if some fail, and then raises the first error."""
    errors = []
    for item in items:
        try:
            work(item)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
