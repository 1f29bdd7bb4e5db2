"""Verifies a whole record from its files. It needs no database."""

import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

from fleetops.errors import Refusal
from fleetops.record import format as fmt
from fleetops.record import sources
from fleetops.record.chain import Chain, RuleViolation
from fleetops.record.sources import Fetch
from fleetops.record.verify_pages import PageCheck
from fleetops.terminal import with_progress

HEAD_LINE = re.compile(rb"([1-9][0-9]{0,14}) ([0-9a-f]{64})\n?")
SAVED_HEAD = re.compile(r"(?:([0-9]{1,15})[ :]+)?([0-9a-f]{64})")
READ_AHEAD = 24


class VerificationError(Refusal):
    def __init__(self, problem: str, seq: int | None = None) -> None:
        super().__init__(f"Entry {seq} is bad: {problem}." if seq else f"{problem}.")
        self.seq = seq


@dataclass(frozen=True)
class Verified:
    log: str
    entries: int
    head: str
    signed_by_authors: int
    without_body: int
    # The entry that `--since` names, if it was given.
    since: int | None
    # Whether there are entries after HEAD. They were not checked.
    beyond_head: bool
    # The fingerprints of the site's keys that are valid at the head.
    site_keys: list[str]
    # How many pages match the export's signed manifest. None if none was checked.
    pages: int | None = None
    # Each follows the words "Not checked:".
    not_checked: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return "The only entry verifies" if self.entries == 1 else f"All {self.entries} entries verify"


def verify(location: str, since: str | None = None, *, require_pages: bool = False) -> Verified:
    saved = SAVED_HEAD.fullmatch(since.strip().lower()) if since is not None else None
    if since is not None and not saved:
        raise Refusal(f"--since takes the hash from an earlier HEAD, or its whole line, not {since[:90]!r}.")
    saved_seq, saved_digest = (int(saved[1] or 0), saved[2]) if saved else (0, None)
    with sources.open_source(location) as source:
        pages = PageCheck(source)
        found = verify_files(source.log, saved_seq, saved_digest, remote=sources.is_url(location))
        try:
            checked = pages.finish(found.entries, found.head, found.site_keys)
        except RuleViolation as problem:
            raise VerificationError(
                f"The pages are bad: {problem}. The signed files under log/ are sound. "
                "The site's operator can repair the pages with `export --repair`"
            ) from None
    if require_pages and checked.pages is None:
        raise VerificationError(f"Not checked: {checked.omissions[0].removesuffix('.')}")
    return replace(found, pages=checked.pages, not_checked=[*checked.omissions, *_omissions(found)])


def _omissions(found: Verified) -> Iterator[str]:
    if found.without_body:
        yield f"the bodies of withheld or redacted entries ({found.without_body}), which are absent."
    if found.beyond_head:
        yield "the entries beyond HEAD."
    if not found.since:
        yield "whether this is the record that you saw before. Give --since a head that you kept."


def verify_files(
    fetch: Fetch, saved_seq: int = 0, saved_digest: str | None = None, *, remote: bool = False
) -> Verified:
    head, digest = _head(fetch)
    with _prefetching(fetch, head) if remote else nullcontext(fetch) as prefetched:
        # On a server, looking for stray signatures would cost a 404 for almost every entry.
        chain, found = Chain(prefetched, check_stray_signatures=not remote), None
        while chain.seq < head:
            for seq in with_progress("Verifying", range(chain.seq + 1, head + 1), head - chain.seq):
                _check_next(chain, head, digest)
                if chain.digest == saved_digest:
                    found = seq
                elif seq == saved_seq:
                    problem = "it is not the entry that you kept, so the record was rewritten"
                    raise VerificationError(problem + _restore_hint(chain), seq)
            if chain.digest != digest:
                raise VerificationError("it is not the entry that HEAD names", head)
            signers_match = _signers_match(chain, fetch(fmt.SIGNERS))
            if chain.missing_bodies or not signers_match:
                # A live site may have redacted an entry, or added a key, since HEAD was read.
                head, digest = _head(fetch)
    beyond = fetch(fmt.file_name(chain.seq + 1, fmt.ENVELOPE)) is not None
    if chain.missing_bodies:
        raise _missing_body_error(chain)
    if not signers_match:
        raise VerificationError(f"{fmt.SIGNERS} is missing, or does not list the keys that the record added")
    if saved_seq > chain.seq:
        problem = f"it is missing, though you kept entry {saved_seq}: the record was cut short"
        raise VerificationError(problem + _restore_hint(chain), chain.seq + 1)
    if saved_digest and not found:
        problem = f"No entry has the hash {saved_digest}: the record was cut short or rewritten since"
        raise VerificationError(problem + _restore_hint(chain))
    site_keys = [name for name, key in chain.keys.items() if key.principal == fmt.SITE and not key.retired_by]
    counts = chain.signed_by_authors, chain.without_body
    return Verified(chain.log, chain.seq, str(chain.digest), *counts, found, beyond, site_keys)


def _head(fetch: Fetch) -> tuple[int, str]:
    line = HEAD_LINE.fullmatch(fetch(fmt.HEAD) or b"")
    if not line:
        raise VerificationError("HEAD is missing, or is not an entry's number and its hash")
    return int(line[1]), line[2].decode()


def _check_next(chain: Chain, head: int, head_digest: str) -> None:
    try:
        chain.check_next()
    except RuleViolation as problem:
        if chain.confirms_missing_body(head, head_digest):
            raise _missing_body_error(chain) from None
        also = f"; entry {min(chain.missing_bodies)} lacks its body too" if chain.missing_bodies else ""
        raise VerificationError(f"{problem}{also}", chain.seq + 1) from None


def _restore_hint(chain: Chain) -> str:
    seq = chain.last_restore
    return f". Entry {seq} says that it was restored from a backup" if seq else ""


def _missing_body_error(chain: Chain) -> VerificationError:
    return VerificationError(
        "its body is missing, and is neither withheld nor redacted", min(chain.missing_bodies)
    )


def _signers_match(chain: Chain, content: bytes | None) -> bool:
    listed = [line for line in (content or b"").split(b"\n") if line and not line.startswith(b"#")]
    return listed == [fmt.signer_line(each.principal, each.key.line).encode() for each in chain.keys.values()]


@contextmanager
def _prefetching(fetch: Fetch, head: int) -> Iterator[Fetch]:
    """Fetches the next files in parallel, since network latency takes most of the time."""
    pending: dict[str, Future[bytes | None]] = {}
    names = (
        fmt.file_name(seq, suffix)
        for seq in range(1, head + 1)
        for suffix in (fmt.ENVELOPE, fmt.SIGNATURE, fmt.BODY)
    )
    pool = ThreadPoolExecutor(8)

    def prefetched(name: str) -> bytes | None:
        while len(pending) < READ_AHEAD and (following := next(names, None)):
            pending[following] = pool.submit(fetch, following)
        return pending.pop(name).result() if name in pending else fetch(name)

    try:
        yield prefetched
    finally:
        pool.shutdown(cancel_futures=True)
