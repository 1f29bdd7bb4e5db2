"""Reads a bearer token again from its file, since Kubernetes and Vault replace theirs as they expire."""

import re
from contextlib import suppress
from pathlib import Path

MAX_LENGTH = 8192
# These name something else in each process.
PER_PROCESS = ("/dev/stdin", "/dev/fd/", "/proc/")


def bearer(text: str) -> str | None:
    """Returns the Authorization header's value, or None if the text is not a token alone."""
    token = text.strip().removeprefix("Bearer ")
    return f"Bearer {token}" if re.fullmatch(f"[!-~]{{1,{MAX_LENGTH}}}", token) else None


def lasting_path(name: str) -> str:
    """Returns the path at which a file can be read again, or "" for standard input or a pipe."""
    # Links are not resolved: Kubernetes rotates a token by moving one.
    path = Path(name).expanduser().absolute()
    return str(path) if name != "-" and path.is_file() and not str(path).startswith(PER_PROCESS) else ""


def read_bearer(path: str) -> str | None:
    with suppress(OSError, UnicodeError):
        # Opening a pipe would block.
        if Path(path).is_file() and Path(path).stat().st_size <= 2 * MAX_LENGTH:
            return bearer(Path(path).read_text("utf-8-sig"))
    return None
