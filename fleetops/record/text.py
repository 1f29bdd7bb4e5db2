"""Validates the text and citations that people write into the record."""

import re
from collections.abc import Collection

from fleetops.access.keys import KEY_PATTERN
from fleetops.errors import Refusal
from fleetops.record.models import Entry

MAX_TEXT_BYTES = 64 * 1024
MAX_CITES = 50
# Control characters, surrogates (from bytes that are not UTF-8), and two characters that XML forbids.
NOT_TEXT = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff\ufffe\uffff]")
SECRET = re.compile(f"{KEY_PATTERN}|-----BEGIN [A-Z ]{{0,20}}PRIVATE KEY-----")


def checked_text(text: str, what: str) -> str:
    """Normalizes and validates a text. `what` is the subject of any error message, such as "The reason"."""
    # A browser sends a textarea's lines with CRLF.
    text = text.replace("\r\n", "\n").replace("\r", "\n").strip()
    if not text:
        raise Refusal(f"{what} is empty. Write something that will help the fleet's next owner.")
    if stray := NOT_TEXT.search(text):
        raise Refusal(f"{what} contains {stray[0]!a}, which is not text. Write it as plain UTF-8.")
    if len(text.encode()) > MAX_TEXT_BYTES:
        raise Refusal(f"{what} is over the limit of {MAX_TEXT_BYTES // 1024} KiB. Shorten it.")
    if SECRET.search(text):
        raise Refusal(f"{what} contains an API key or a private key, which is never published. Remove it.")
    return text


def checked_line(text: str, what: str, max_length: int) -> str:
    line = " ".join(checked_text(text, what).split())
    if reversing := re.search("[\u202d\u202e]", line):
        raise Refusal(f"{what} contains {reversing[0]!a}, which makes text read backwards. Remove it.")
    if len(line) > max_length:
        raise Refusal(f"{what} has {len(line)} characters, and the limit is {max_length}. Shorten it.")
    return line


def checked_cites(cites: Collection[int]) -> list[int]:
    if len(cites) > MAX_CITES:
        raise Refusal(f"An entry can cite at most {MAX_CITES} others.")
    for seq in cites:
        if not Entry.objects.filter(seq=seq).exists():
            raise Refusal(f"There is no entry {seq} to cite. The thread shows each entry's number.")
    return sorted(set(cites))
