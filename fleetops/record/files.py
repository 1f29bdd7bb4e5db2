"""The record as the files that a stranger verifies."""

import re

from fleetops.record.log import ENTRY_NAMESPACE, published
from fleetops.record.models import Kind

ENTRY_FILE = re.compile(r"([0-9]{6,15})(\.json|\.json\.sig|\.body\.json)")


def read_file(name: str) -> bytes | None:
    if name == "HEAD":
        head = published().first()
        return f"{head.seq} {head.digest}\n".encode() if head else None
    if name == "allowed_signers":
        keys = [entry.content["adds"] for entry in published().filter(kind=Kind.KEY).reverse()]
        lines = [f'{key["principal"]} namespaces="{ENTRY_NAMESPACE}" {key["public_key"]}\n' for key in keys]
        return "".join(lines).encode()
    match = ENTRY_FILE.fullmatch(name)
    entry = published().filter(seq=int(match[1])).first() if match else None
    if not match or not entry or entry.stem != match[1]:
        return None
    files = {".json": entry.envelope, ".json.sig": entry.signature, ".body.json": entry.body.content}
    return bytes(files[match[2]])
