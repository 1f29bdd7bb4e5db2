"""A temporary DuckDB database that reads the files, under limits on memory, disk and time."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event, Thread
from typing import Any

import duckdb
import numpy as np
from tqdm import tqdm

from fleetops.errors import Refusal
from fleetops.sizing.traffic.trace import Floats

MEMORY_MIB, MAX_S = 300, 900
TOO_WIDE = "has more cells than the header. Put quotes around any cell that contains the separator."
# DuckDB's errors, in the user's terms. The first that matches applies.
CAUSES = {
    r"Line: (\d+)\n.*\nExpected Number of Col": rf", line \1 {TOO_WIDE}",
    r"Line: (\d+)\n.*Maximum line size": r", line \1 is over the limit of 16 MiB, or has an open quotation.",
    "^Not implemented Error: The Parallel CSV": " has a line that is over the limit of 16 MiB.",
    r"CSV Error on Line: (\d+)": r", line \1: a quotation mark is out of place. Close it, or remove it.",
    "maximum_object_size": " has a JSON value that is unfinished, or over the limit of 64 MiB. Split it.",
    r"Malformed JSON.* in (line|record)\S* (\d+): ([^.]*)": r" is not valid JSON at or before \1 \2: \3.",
    "^[^:]*: Refusal: (.*)": r" \1",
    "^Out of Memory": " is over the limit on memory or on temporary files. Export a shorter range.",
    "^INTERRUPT": " takes over the limit of 15 minutes to read. Split it, or count its requests per minute.",
    "^(?:Invalid Input|Conversion|Out of Range|IO) Error: ([^\n]{0,200})": r" cannot be read: \1",
}


class Database:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Each thread has buffers of its own, and the limit on memory has room for two.
        self.connection = duckdb.connect(
            config={"temp_directory": str(folder), "threads": 2, "autoinstall_known_extensions": False}
        )
        self.rows("SET TimeZone = UTC; SET enable_progress_bar = false")
        self.rows("SET max_temp_directory_size = '16GiB'")

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        return self.connection.execute(query).fetchall()

    def value(self, query: str) -> Any:
        return self.rows(query)[0][0]

    def arrays(self, query: str) -> list[Floats]:
        """Returns each column of the result, with NaN for NULL."""
        columns = self.connection.execute(query).fetchnumpy().values()
        return [np.ma.filled(np.asanyarray(each, float), np.nan) for each in columns]

    def limit_memory(self, more_mib: int = 0) -> None:
        self.rows(f"SET memory_limit = '{MEMORY_MIB + more_mib}MiB'")

    @contextmanager
    def reading(self, file: str) -> Iterator[None]:
        """Shows the time that has passed, ends a read that takes too long, and explains DuckDB's errors."""
        done, deadline, bar = Event(), time.monotonic() + MAX_S, "Reading {desc} {elapsed}"

        def watch() -> None:
            ticks = iter(lambda: done.wait(0.2), True)
            for _ in tqdm(ticks, file, bar_format=bar, leave=False, disable=None, delay=1):
                if time.monotonic() > deadline:
                    self.connection.interrupt()

        (watcher := Thread(target=watch, daemon=True)).start()
        try:
            self.limit_memory()
            yield
        except RecursionError:
            raise Refusal(f"{file} has JSON that is nested too deeply. Export only its records.") from None
        except (duckdb.Error, RuntimeError) as error:
            # DuckDB reports Ctrl-C as an error of its own.
            if re.match("Query interrupted|.*the UDF: KeyboardInterrupt", str(error)):
                raise KeyboardInterrupt from None
            for pattern, cause in CAUSES.items():
                if found := re.search(pattern, str(error), re.S):
                    raise Refusal(file + found.expand(cause)) from None
            raise
        finally:
            done.set()
            watcher.join()


def literal(text: object) -> str:
    return "'" + str(text).encode(errors="replace").decode().replace("'", "''").replace("\0", "") + "'"


def matches(cell: str, pattern: str) -> str:
    """Returns SQL that tests a whole cell against a regular expression, in any letter case."""
    return f"regexp_full_match(coalesce({cell}, ''), {literal(f' *(?:{pattern}) *')}, 'is')"
