"""Starting and ending a process without the garbage collector's walks through what it imports."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Imports make about this many objects, and next to no garbage.
YOUNG_OBJECTS = 50_000


def collect_seldom() -> None:
    """For a process that no caller waits on from one millisecond to the next."""
    gc.set_threshold(YOUNG_OBJECTS)
    atexit.register(gc.freeze)


@contextmanager
def loading() -> Iterator[None]:
    """What is made meanwhile stays for good."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
