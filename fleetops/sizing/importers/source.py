"""Reads a file's text a block at a time, unpacking gzip."""

import codecs
import gzip
import json
import zlib
from collections.abc import Iterator
from io import TextIOWrapper
from pathlib import Path

from fleetops.errors import Refusal
from fleetops.progress import with_progress

MAX_BYTES = 2 * 2**30
BLOCK = 2**20
NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x28\xb5\x2f\xfd", b"BZh9", b"\xfd7zXZ", b"%PDF")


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
