"""Reads a file's text in blocks, and defines the form that every format becomes: named columns of text."""

import codecs
import gzip
import json
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from io import TextIOWrapper
from itertools import compress
from pathlib import Path
from typing import Self

from fleetops.errors import Refusal
from fleetops.sizing.importers.names import LONGEST
from fleetops.terminal import with_progress

MAX_COLUMNS = 5000
MAX_CELLS = 20_000_000
MAX_BYTES = 2 * 2**30
BLOCK = 2**20
NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x28\xb5\x2f\xfd", b"BZh9", b"\xfd7zXZ", b"%PDF")


@dataclass(frozen=True)
class Rows:
    file: str
    names: Sequence[str]
    # Called only for the columns that are needed.
    column: Callable[[str], Sequence[str]]
    lines: Sequence[int]
    # None for JSON.
    separator: str | None = None
    # What `lines` counts.
    place: str = "line"

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int) -> str:
        return f"{self.file}, {self.place} {self.lines[row]}"

    def refusal(self, name: str, cell: str, problem: str) -> Refusal:
        where = self.where(self.column(name).index(cell))
        return Refusal(f"{where}: {short(cell.strip())!r} in {short(name)!r} {problem}")

    def only(self, kept: Sequence[bool]) -> Self:
        column = cache(lambda name: list(compress(self.column(name), kept)))
        return replace(self, column=column, lines=list(compress(self.lines, kept)))


def check_size(file: str, names: Collection[str], rows: int) -> None:
    """Refuses too many columns or cells. A missing cell takes no room in the file, but does in memory."""
    if len(names) > MAX_COLUMNS:
        raise Refusal(
            f"{file} has over the limit of {MAX_COLUMNS:,} columns, keys or series. "
            "Export fewer, or their sum."
        )
    if len(longest := max(names, key=len, default="")) > LONGEST:
        raise Refusal(f"{file} has a name over the limit of {LONGEST:,} characters: {short(longest)!r}.")
    if len(names) * rows > MAX_CELLS:
        raise Refusal(
            f"{file} has {len(names):,} columns, keys or series, and {rows:,} rows that mostly lack them. "
            f"That is over the limit of {MAX_CELLS:,} cells. Export fewer, or their sum."
        )


def short(text: str) -> str:
    """Shortens a name, and keeps its end, where the labels that distinguish series are."""
    text = text if len(text) <= 70 else f"{text[:40]}...{text[-27:]}"
    return "".join(letter if letter.isprintable() else " " for letter in text)


def listed(names: Sequence[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(repr(short(name)) for name in names[:most]) + more


def as_cp1252(error: UnicodeError) -> tuple[str, int]:
    """Excel on Windows saves CSV in this encoding, with nothing to mark it."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("as-cp1252", as_cp1252)


def blocks_of(path: Path) -> Iterator[str]:
    try:
        if path.exists() and not path.is_file():
            raise Refusal(f"{path.name or path} is a folder or a pipe. Name the files themselves.")
        with path.open("rb") as raw:
            packed = raw.peek(2).startswith(b"\x1f\x8b")
            size = unpacked_size(path) if packed else path.stat().st_size
            if size > MAX_BYTES:
                raise Refusal(
                    f"{path.name} is over the limit of 2 GiB. Split it, or count its requests per minute."
                )
            stream = gzip.GzipFile(fileobj=raw) if packed else raw
            head = stream.read(512)
            stream.seek(0)
            if head.startswith(NOT_TEXT) or head[257:262] == b"ustar":
                raise Refusal(f"{path.name} is a workbook, an archive or the like. Save it as CSV or JSON.")
            with TextIOWrapper(stream, json.detect_encoding(head), "as-cp1252") as text:
                for _ in with_progress(
                    f"Reading {path.name}", range(size // BLOCK + 1), size // BLOCK + 1, "MiB"
                ):
                    yield text.read(BLOCK)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise Refusal(f"{path.name} is a damaged or unfinished gzip file. Copy it again.") from None
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from None


def unpacked_size(path: Path) -> int:
    """Unpacks up to the limit to find the size, since gzip's own size field wraps at 4 GiB."""
    size = 0
    with gzip.open(path) as file:
        while size <= MAX_BYTES and (block := file.read(BLOCK)):
            size += len(block)
    return size
