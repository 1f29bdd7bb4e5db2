"""Unpacks a file into UTF-8 text in the temporary folder."""

import json
import os
import re
import subprocess
import sys
from io import BufferedReader, RawIOBase, TextIOWrapper
from pathlib import Path
from typing import cast

import chardet
from xopen import xopen

from fleetops.errors import Refusal

MAX_BYTES, BLOCK = 2 * 2**30, 2**20
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
SPLIT = "Split it, or count its requests per minute."


def texts_of(path: Path, copy: Path) -> dict[str, Path]:
    """Returns the text of each sheet of a workbook by its name, or that of any other file under ""."""
    try:
        # By its descriptor, so that the content shows the compression, and not the name.
        with os.fdopen(os.open(path, os.O_RDONLY), "rb") as raw, copy.open("wb") as saved:
            stream = BufferedReader(cast(RawIOBase, xopen(raw, "rb", threads=0)), BLOCK)
            found = chardet.detect(stream.peek(), include_encodings=ENCODINGS)
            text, is_text = TextIOWrapper(stream, found["encoding"], "replace"), bool(found["encoding"])
            size = path.stat().st_size
            while size <= MAX_BYTES:
                if not saved.write(text.read(BLOCK).encode() if is_text else stream.read(BLOCK)):
                    break
                size = max(size, saved.tell())
    except Exception as error:
        # Each decompressor has errors of its own.
        cause = getattr(error, "strerror", None) or "It is a damaged or unfinished compressed file"
        raise Refusal(f"{path.name} cannot be read or unpacked. {cause}.") from None
    if size > MAX_BYTES:
        raise Refusal(f"{path.name} is over the limit of 2 GiB when unpacked. {SPLIT}")
    if is_text:
        return {"": copy}
    program = [sys.executable, "-P", str(Path(__file__).with_name("convert.py"))]
    arguments = [str(copy), str(found["mime_type"]), str(MAX_BYTES)]
    done = subprocess.run([*program, *arguments], capture_output=True, text=True, errors="replace")
    if done.returncode < 0 or re.search("Memory|too large|overflow|limit exceeded", done.stderr):
        raise Refusal(f"{path.name} unpacks to over 2 GiB, or takes 1 GiB of memory or 2 minutes. {SPLIT}")
    if done.returncode:
        raise Refusal(f"{path.name} is not text, Parquet or a workbook, or is damaged. Export it again.")
    return {name: copy.with_name(f"{at}.csv") for at, name in enumerate(json.loads(done.stdout))}
