"""The file names and encodings that the record's writer and verifier share. See docs/record.md."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

FORMAT = 1
SITE = "site"
ENTRY_NAMESPACE = "fleetops-entry"
AUTHOR_NAMESPACE = "fleetops-decision"

HEAD = "HEAD"
SIGNERS = "allowed_signers"
ENVELOPE = ".json"
SIGNATURE = ".json.sig"
BODY = ".body.json"
AUTHOR_SIGNATURE = ".body.json.sig"


def file_name(seq: int, suffix: str) -> str:
    return f"{seq:06d}{suffix}"


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def encode(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()


def signer_line(principal: str, public_key: str) -> str:
    namespace = ENTRY_NAMESPACE if principal == SITE else AUTHOR_NAMESPACE
    return f'{principal} namespaces="{namespace}" {public_key}'
