"""Checks an export's pages against its signed manifest. verify.sh applies the same rules."""

import json
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import compress, islice

from fleetops.errors import Refusal
from fleetops.record import format as fmt
from fleetops.record import manifest, sshsig
from fleetops.record.chain import RuleViolation
from fleetops.record.manifest import Manifest
from fleetops.record.sources import RecordSource
from fleetops.terminal import with_progress

BATCH = 64
NAMES_SHOWN = 10
NO_MANIFEST = (
    f"any page, so do not rely on one. There is no {manifest.FILE}: a running site and an older export "
    "have none, and whoever edits an export can delete it."
)
UPDATING = "any page, so do not rely on one. The export is being updated, or was cut off. Try again later."
NO_LISTING = f"any file that {manifest.FILE} does not list. A web server does not say which files it has."


@dataclass(frozen=True)
class PageCheckResult:
    # None if none was checked.
    pages: int | None
    # Each follows the words "Not checked:".
    omissions: list[str]


class PageCheck:
    """Hashes the pages first, and checks the manifest once the slower check of entries has found the keys."""

    def __init__(self, source: RecordSource) -> None:
        self._source, self._initial = source, _change_markers(source)
        _, self._content, self._signature = self._initial
        self._manifest = Manifest.decode(self._content)
        hashes = (self._manifest and self._manifest.hashes) or {}
        self._mismatch = next(_mismatches(source, hashes), None)
        self._unlisted = _unlisted(source, hashes) if hashes else []

    def finish(self, seq: int, head: str, site_keys: Collection[str]) -> PageCheckResult:
        try:
            return self._check(seq, head, site_keys)
        except RuleViolation:
            if _change_markers(self._source) != self._initial:
                return PageCheckResult(None, [UPDATING])
            raise

    def _check(self, seq: int, head: str, site_keys: Collection[str]) -> PageCheckResult:
        # Check the content, because some servers answer every URL with a page.
        if not self._content.startswith(manifest.MAGIC):
            own_page = self._source.page("log/index.html") or b""
            if self._signature.startswith(sshsig.BEGIN.encode()) or manifest.FILE.encode() in own_page:
                raise RuleViolation(f"{manifest.FILE} is missing, and this export had one")
            return PageCheckResult(None, [NO_MANIFEST])
        if signer_of(self._content, self._signature) not in site_keys:
            raise RuleViolation(f"{manifest.FILE} is not signed by the site's current key")
        if (parsed := self._manifest) is None:
            raise RuleViolation(f"{manifest.FILE} is in a format that needs a newer verifier")
        if (parsed.seq, parsed.head) != (seq, head):
            raise RuleViolation(f"{manifest.FILE} was signed for another head, at entry {parsed.seq}")
        if parsed.hashes is None:
            return PageCheckResult(None, [UPDATING])
        if self._mismatch:
            raise RuleViolation(f"{self._mismatch} is missing, or is not the file that the site signed")
        if added := next(filter(manifest.PAGE_NAME.fullmatch, self._unlisted), None):
            raise RuleViolation(f"{json.dumps(added)} is named like a page, and the site did not sign it")
        return PageCheckResult(len(parsed.hashes), [*self._omissions()])

    def _omissions(self) -> Iterator[str]:
        if self._source.folder is None:
            yield NO_LISTING
        elif self._unlisted:
            names = ", ".join(map(json.dumps, self._unlisted[:NAMES_SHOWN]))
            yield f"files that the site did not sign ({len(self._unlisted)}), such as {names}."


def signer_of(content: bytes, signature: bytes) -> str | None:
    """The fingerprint of the key that signed a manifest."""
    try:
        return sshsig.signer_of(content, signature, manifest.NAMESPACE).fingerprint
    except sshsig.Malformed:
        return None


def _change_markers(source: RecordSource) -> tuple[bytes, bytes, bytes]:
    """HEAD, the manifest and its signature. An export changes one of them before it changes any page."""
    content = source.page(manifest.FILE) or b""
    signature = source.page(manifest.SIGNATURE) or b""
    return source.log(fmt.HEAD) or b"", content, signature


def _mismatches(source: RecordSource, hashes: Mapping[str, str]) -> Iterator[str]:
    def differs(name: str) -> bool:
        return (content := source.page(name)) is None or fmt.sha256(content) != hashes[name]

    names = iter(with_progress("Checking", hashes, len(hashes), "pages"))
    with ThreadPoolExecutor(8) as pool:
        map_names = map if source.folder else pool.map
        while batch := list(islice(names, BATCH)):
            yield from compress(batch, map_names(differs, batch))


def _unlisted(source: RecordSource, hashes: Mapping[str, str]) -> list[str]:
    try:
        present = manifest.non_record_files(source.folder) if source.folder else ()
        return sorted(name for name in present if name not in hashes)
    except OSError as error:
        raise Refusal(f"Cannot read {error.filename}: {error.strerror}.") from None
