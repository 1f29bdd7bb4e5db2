"""Speeds up a process's start and exit, by keeping the garbage collector from scanning its imports."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Imports create about this many objects, and almost no garbage.
YOUNG_OBJECTS = 50_000


def reduce_gc() -> None:
    """Makes collections rarer and longer, for a process in which a short pause does no harm."""
    gc.set_threshold(YOUNG_OBJECTS)
    atexit.register(gc.freeze)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the collector, and then exempts all existing objects from later collections."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
