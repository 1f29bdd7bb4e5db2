"""An export's manifest: the hash of each page, signed by the site. See docs/record.md."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

FILE = "pages.sha256"
SIGNATURE = f"{FILE}.sig"
NAMESPACE = "fleetops-export"
MAGIC = b"# fleetops-export "
HEADER = re.compile(r"# fleetops-export 1 (complete|updating) ([1-9][0-9]{0,14}) ([0-9a-f]{64}) (\w+)")
# No path component may begin with a dot, so no name can point outside the export.
LINE = re.compile(r"([0-9a-f]{64})  ((?:[A-Za-z0-9][A-Za-z0-9._~-]*/)*[A-Za-z0-9][A-Za-z0-9._~-]*)")

# verify.sh repeats these three. Keep them in step.
FOLDERS = ("log", "entries", "fleets", "archive", "static")
NOT_PAGES = re.compile(
    r"log/(HEAD|allowed_signers|[0-9]{6,}(\.body)?\.json(\.sig)?)|pages\.sha256(\.sig)?|\.export\.(json|draft)"
)
PAGE_NAME = re.compile(
    r"entries/[0-9]+/index\.html|(archive|fleets/[^/]+)/(all|written)-[0-9]+\.html"
    r"|fleets/[^/]+/(index\.html|feed\.atom)"
)


@dataclass(frozen=True)
class Manifest:
    seq: int
    head: str
    # Identifies the version of the code that rendered the pages.
    edition: str
    # By file name. None while an export is updating the pages.
    hashes: dict[str, str] | None

    def encode(self) -> bytes:
        state = "updating" if self.hashes is None else "complete"
        lines = [f"{digest}  {name}\n" for name, digest in sorted((self.hashes or {}).items())]
        return MAGIC + "".join([f"1 {state} {self.seq} {self.head} {self.edition}\n", *lines]).encode()

    @classmethod
    def decode(cls, content: bytes) -> "Manifest | None":
        """Returns None if the manifest is malformed, or in a newer format."""
        first, *lines = content.decode("latin-1").removesuffix("\n").split("\n")
        hashes = {found[2]: found[1] for line in lines if (found := LINE.fullmatch(line))}
        if not (header := HEADER.fullmatch(first)) or len(hashes) != len(lines):
            return None
        return cls(int(header[2]), header[3], header[4], hashes if header[1] == "complete" else None)


def non_record_files(export: Path, within: str = "") -> Iterator[str]:
    """Yields an export's files, except the record's own. A foreign folder, such as .git, counts as one."""
    with os.scandir(export / within) as found:
        for each in found:
            name = within + each.name
            if each.is_dir(follow_symlinks=False) and (within or name in FOLDERS):
                yield from non_record_files(export, f"{name}/")
            elif not NOT_PAGES.fullmatch(name):
                yield name
