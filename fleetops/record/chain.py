"""Verifies entries one by one against those before them. Only entry 1 is taken on trust."""

from dataclasses import dataclass
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fleetops.record import format as fmt
from fleetops.record import sshsig
from fleetops.record.sources import Fetch


class RuleViolation(Exception):
    """An entry breaks a rule. The message is a clause, such as "its body is missing"."""


class StrictContent(BaseModel):
    model_config = ConfigDict(strict=True)


Model = TypeVar("Model", bound=StrictContent)


class Envelope(StrictContent):
    format: int
    log: str
    seq: int
    kind: str
    prev: str | None
    body: str
    author_sig: str | None
    withheld: bool
    redacts: int | None


class Author(StrictContent):
    name: str


class KeyReference(StrictContent):
    principal: str = Field(pattern=r"^[a-z0-9][a-z0-9._-]*$")
    public_key: str
    fingerprint: str


class Content(StrictContent):
    kind: str
    log: str
    author: Author


class KeyContent(StrictContent):
    adds: KeyReference | None = None
    retires: KeyReference | None = None


class FleetReference(StrictContent):
    id: str


class DecisionContent(StrictContent):
    fleet: FleetReference
    replaces: str | None


class ReleaseContent(StrictContent):
    releases: list[int] = []


@dataclass
class TrustedKey:
    principal: str
    key: sshsig.PublicKey
    retired_by: int | None = None


class Chain:
    """The verifier's state. Its memory grows with keys, fleets and redactions, but not with entries."""

    def __init__(self, fetch: Fetch, *, check_stray_signatures: bool) -> None:
        self._check_stray_signatures = check_stray_signatures
        self._fetch = fetch
        self._key_entries: set[int] = set()
        self._last_decisions: dict[str, tuple[int, str]] = {}
        self._redacted: set[int] = set()
        self.seq = 0
        self.digest: str | None = None
        self.log = ""
        self.keys: dict[str, TrustedKey] = {}
        # Entries whose body is missing. Each is an error unless a later entry redacts it.
        self.missing_bodies: set[int] = set()
        self.signed_by_authors = self.without_body = 0
        self.last_restore: int | None = None

    def check_next(self) -> None:
        seq = self.seq + 1
        signed = self._required(seq, fmt.ENVELOPE, "its envelope")
        signer = _signer(signed, self._required(seq, fmt.SIGNATURE, "the site's signature"), fmt.SITE)
        if seq == 1:
            self.log = signer.fingerprint
        else:
            self._check_trusted(signer, fmt.SITE)
        envelope = _parse(Envelope, signed, "envelope")
        self._check_envelope(seq, envelope)
        wants_signature = envelope.author_sig or self._check_stray_signatures
        signature = self._fetch(fmt.file_name(seq, fmt.AUTHOR_SIGNATURE)) if wants_signature else None
        if signature is not None and envelope.author_sig is None:
            raise RuleViolation("an author's signature lies beside it, and its envelope names none")
        body = self._fetch(fmt.file_name(seq, fmt.BODY))
        if body and envelope.author_sig and not signature:
            # A live site may have redacted it since the body was read ahead.
            body = self._fetch(fmt.file_name(seq, fmt.BODY))
        if body is None:
            self._record_missing_body(envelope)
        else:
            self._check_body(envelope, body, signature, fmt.sha256(signed))
        if seq == 1:
            self._check_trusted(signer, fmt.SITE)
        if envelope.redacts is not None:
            self._redacted.add(envelope.redacts)
            self.missing_bodies.discard(envelope.redacts)
        if envelope.kind == "restore":
            self.last_restore = seq
        self.seq, self.digest = seq, fmt.sha256(signed)

    def confirms_missing_body(self, head: int, head_digest: str) -> bool:
        """After an error, tells whether an earlier entry's missing body is certainly an error too.

        That is so only if the remaining envelopes chain to the head, and none of them redacts the entry.
        """
        digest = self.digest
        for seq in range(self.seq + 1, head + 1):
            signed = self._fetch(fmt.file_name(seq, fmt.ENVELOPE)) if self.missing_bodies else None
            try:
                envelope = _parse(Envelope, signed or b"", "envelope")
            except RuleViolation:
                return False
            if envelope.prev != digest:
                return False
            digest = fmt.sha256(signed or b"")
            self.missing_bodies.discard(envelope.redacts or 0)
        return bool(self.missing_bodies) and digest == head_digest

    def _required(self, seq: int, ending: str, what: str) -> bytes:
        name = fmt.file_name(seq, ending)
        if (content := self._fetch(name)) is None:
            raise RuleViolation(f"{what}, {name}, is missing")
        return content

    def _check_trusted(self, key: sshsig.PublicKey, principal: str) -> None:
        trusted = self.keys.get(key.fingerprint)
        if trusted is None or trusted.principal != principal:
            raise RuleViolation(
                f"it is signed by {key.fingerprint}, which the record has not added for {principal!r}"
            )
        if retired_by := trusted.retired_by:
            raise RuleViolation(f"it is signed by {key.fingerprint}, which entry {retired_by} retired")

    def _check_envelope(self, seq: int, envelope: Envelope) -> None:
        if envelope.format != fmt.FORMAT:
            raise RuleViolation(f"it is in format {envelope.format}, which needs a newer fleetops")
        if envelope.log != self.log:
            raise RuleViolation("it belongs to another record")
        if envelope.seq != seq:
            raise RuleViolation(f"its file contains entry {envelope.seq}")
        if envelope.prev != self.digest:
            raise RuleViolation("it does not follow the entry before it")
        redacts = envelope.redacts
        if redacts is not None and (not 0 < redacts < seq or redacts in self._key_entries):
            raise RuleViolation(f"it redacts entry {redacts}, which cannot be redacted")
        if envelope.kind == "key" and envelope.withheld:
            raise RuleViolation("it is a key entry, and those are never withheld")

    def _record_missing_body(self, envelope: Envelope) -> None:
        if envelope.kind == "key":
            raise RuleViolation("its body is missing, and a key entry is never redacted")
        if not envelope.withheld:
            self.missing_bodies.add(envelope.seq)
        self.without_body += 1

    def _check_body(self, envelope: Envelope, body: bytes, signature: bytes | None, digest: str) -> None:
        if fmt.sha256(body) != envelope.body:
            raise RuleViolation("its body does not match the hash in its envelope")
        content = _parse(Content, body, "body")
        if (content.kind, content.log) != (envelope.kind, self.log):
            raise RuleViolation("its body was written for another kind of entry, or another record")
        if envelope.author_sig is not None:
            if signature is None:
                raise RuleViolation("its author's signature is missing")
            if fmt.sha256(signature) != envelope.author_sig:
                raise RuleViolation("its author's signature does not match the hash in its envelope")
            self._check_trusted(_signer(body, signature, "author"), content.author.name)
            self.signed_by_authors += 1
        if envelope.kind == "key":
            self._change_keys(envelope.seq, _parse(KeyContent, body, "body"))
        elif envelope.kind == "decision":
            self._check_replaces(envelope.seq, digest, _parse(DecisionContent, body, "body"))
        elif envelope.kind in ("release", "redaction"):
            for seq in set(_parse(ReleaseContent, body, "body").releases) - self._redacted:
                if self._fetch(fmt.file_name(seq, fmt.BODY)) is None:
                    self.missing_bodies.add(seq)

    def _change_keys(self, seq: int, content: KeyContent) -> None:
        self._key_entries.add(seq)
        if content.retires and (retired := self.keys.get(_load_key(content.retires).fingerprint)):
            retired.retired_by = retired.retired_by or seq
        if content.adds:
            key = _load_key(content.adds)
            if key.fingerprint in self.keys:
                raise RuleViolation(f"it adds {key.fingerprint} a second time")
            self.keys[key.fingerprint] = TrustedKey(content.adds.principal, key)

    def _check_replaces(self, seq: int, digest: str, decision: DecisionContent) -> None:
        """Checks that a decision replaces its fleet's latest, so that a site cannot replay a signed one."""
        last_seq, last_digest = self._last_decisions.get(decision.fleet.id, (0, None))
        if decision.replaces != last_digest and not self._is_between(decision.replaces, last_seq, seq):
            raise RuleViolation("it does not replace the decision that was in force")
        self._last_decisions[decision.fleet.id] = (seq, digest)

    def _is_between(self, digest: str | None, after: int, before: int) -> bool:
        """Whether `digest` is of a decision in that range, which was skipped because its body is absent."""
        for seq in range(before - 1, after, -1):
            signed = self._required(seq, fmt.ENVELOPE, "an earlier envelope")
            if fmt.sha256(signed) == digest:
                envelope = _parse(Envelope, signed, "envelope")
                return (envelope.seq, envelope.kind) == (seq, "decision")
        return False


def _signer(message: bytes, signature: bytes, role: str) -> sshsig.PublicKey:
    namespace = fmt.ENTRY_NAMESPACE if role == fmt.SITE else fmt.AUTHOR_NAMESPACE
    try:
        return sshsig.signer_of(message, signature, namespace)
    except sshsig.Malformed as error:
        raise RuleViolation(f"the {role}'s signature is bad: {error}") from None


def _load_key(reference: KeyReference) -> sshsig.PublicKey:
    try:
        key = sshsig.PublicKey.from_line(reference.public_key)
    except sshsig.Malformed as error:
        raise RuleViolation(f"it names a key that cannot be used: {error}") from None
    if key.fingerprint != reference.fingerprint:
        raise RuleViolation("it gives a key the wrong fingerprint")
    return key


def _parse(model: type[Model], content: bytes, what: str) -> Model:
    try:
        return model.model_validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise RuleViolation(f"its {what} is malformed ({field}: {first['msg']})") from None
