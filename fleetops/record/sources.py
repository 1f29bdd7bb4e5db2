"""Reads a record's files for the verifier, from a folder or a web server."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx2

from fleetops.errors import Refusal
from fleetops.record.format import ENVELOPE, HEAD, file_name

# Returns a file's bytes, or None if there is no such file.
Fetch = Callable[[str], bytes | None]

# Far above the largest body. Reading stops there, and the file then fails its hash or its signature.
MAX_FILE_BYTES = 4 * 2**20
# The largest such file is the manifest, at about 100 bytes per entry.
MAX_PAGE_BYTES = 256 * 2**20
# A storage bucket that forbids listing answers 403 for a missing file.
NOT_FOUND_STATUSES = (403, 404, 410)


@dataclass(frozen=True)
class RecordSource:
    log: Fetch
    # Takes a path from the root of the site or export.
    page: Fetch
    # The export's root. None for a web server.
    folder: Path | None


def is_url(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


@contextmanager
def open_source(location: str) -> Iterator[RecordSource]:
    """Opens a site or an export, given its root or its log/ folder."""
    with httpx2.Client(follow_redirects=True, timeout=30) if is_url(location) else nullcontext() as client:
        fetch = partial(_download, client) if client else _read
        base = location.removeprefix("file://").removesuffix("index.html").rstrip("/")
        for folder in (f"{base}/log", base):
            if fetch(folder, HEAD) is not None or fetch(folder, file_name(1, ENVELOPE)) is not None:
                root = (folder if client else str(Path(folder).absolute())).removesuffix("/log") or "/"
                page = partial(fetch, root, limit=MAX_PAGE_BYTES)
                yield RecordSource(partial(fetch, folder), page, None if client else Path(root))
                return
    raise Refusal(
        f"There is no record at {location}. Give a site's address, or a folder that `export` wrote."
    )


def _read(folder: str, name: str, limit: int = MAX_FILE_BYTES) -> bytes | None:
    try:
        with Path(folder, name).open("rb") as file:
            # read(n) allocates n bytes up front, so ask for no more than the file has.
            return file.read(min(limit, os.fstat(file.fileno()).st_size))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Refusal(f"Cannot read {error.filename}: {error.strerror}.") from None


def _download(client: httpx2.Client, folder: str, name: str, limit: int = MAX_FILE_BYTES) -> bytes | None:
    url, content = f"{folder}/{name}", bytearray()
    try:
        with client.stream("GET", url) as response:
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) >= limit:
                    break
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise Refusal(f"Cannot fetch {url} ({error}). Check the address, and try again.") from None
    if response.status_code in NOT_FOUND_STATUSES:
        return None
    if response.status_code != 200:
        raise Refusal(
            f"{url} answered {response.status_code}, so the record could not be checked. Try again."
        )
    return bytes(content)
