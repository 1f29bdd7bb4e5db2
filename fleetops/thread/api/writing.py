"""Adding to the record from elsewhere. An API key vouches for the sender, or their own signature does."""

from datetime import datetime
from typing import Annotated, Any, Literal

from django.http import HttpRequest
from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, TypeAdapter

from fleetops.access.models import User
from fleetops.access.permissions import Actor, Denied, author_of
from fleetops.errors import Refusal
from fleetops.fleets import decisions, notes
from fleetops.fleets.models import DEFAULT_RULES, Fleet
from fleetops.record import log
from fleetops.record.models import Entry, Kind
from fleetops.record.reading import Reader
from fleetops.thread.api.reading import Document, described, no_such_fleet

StatedTime = Annotated[str, Field(pattern=r"^[0-9T:-]{19}Z$"), AfterValidator(datetime.fromisoformat)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Proposed(Strict):
    fixed: int | None = None
    floor: int | None = None
    ceiling: int | None = None
    queue_target_s: float = DEFAULT_RULES.queue_target_s
    begins: AwareDatetime | None = Field(default=None, alias="from")
    until: AwareDatetime | None = None
    cancels: list[int] = []
    why: str
    cites: list[int] = []
    rejected: list[str] = []
    prediction: str = ""
    expected_replicas: float | None = None
    expected_within_percent: float | None = None
    replacing: int | None = None

    def proposal(self) -> decisions.Proposal:
        floor = self.floor if self.fixed is None else self.fixed
        if floor is None or len({self.fixed is not None, self.floor is None, self.ceiling is None}) > 1:
            raise Refusal("Give either 'fixed', or both 'floor' and 'ceiling'.")
        return decisions.Proposal(
            floor,
            self.why,
            cites=self.cites,
            rejected=self.rejected,
            prediction=self.prediction,
            ceiling=self.ceiling,
            queue_target_s=self.queue_target_s,
            begins=self.begins,
            ends=self.until,
            cancels=self.cancels,
            expected_replicas=self.expected_replicas,
            expected_within_percent=self.expected_within_percent,
        )


class ToSign(Proposed):
    fingerprint: str = Field(pattern=r"^SHA256:[A-Za-z0-9+/]{43}$")


class Signed(Strict):
    body: str
    signature: str


class Prediction(Strict):
    text: str
    replicas: float | None = None
    within_percent: float | None = None


class SignedBody(BaseModel):
    """Enough of a decision's shape to draft it again, which checks the rest."""

    model_config = ConfigDict(strict=True)
    author: dict[Literal["name", "type", "responsible"], str]
    text: str
    size: dict[Literal["floor", "ceiling"], int] = Field(min_length=2)
    queue_target_s: float
    begins: StatedTime | None = Field(alias="from")
    until: StatedTime | None
    cancels: list[int]
    rejected: list[str]
    prediction: Prediction | None
    removes: bool
    replaces: str | None
    cites: list[int]
    salt: str = Field(pattern=r"^[0-9a-f]{32}$")


class Lesson(Strict):
    kind: Literal["lesson"]
    fleet: str
    title: str
    text: str
    cites: list[int] = []


class Response(Strict):
    kind: Literal["reply", "correction", "outcome"]
    entry: int
    text: str
    verdict: str = ""
    cites: list[int] = []


NOTE: TypeAdapter[Lesson | Response] = TypeAdapter(Annotated[Lesson | Response, Field(discriminator="kind")])
OBJECT = TypeAdapter(dict[str, Any])


def draft(request: HttpRequest, actor: Actor, name: str) -> Document:
    """The bytes for an author to sign. Whoever may read the fleet could write them, so they need no scope."""
    asked, fleet = ToSign.model_validate_json(request.body), _fleet(actor, name)
    author = _user(log.good_signer(asked.fingerprint).principal)
    told_of = {fleet.decision_in_force(), fleet.latest_decision()}
    if not all(Reader.of(actor).show(each.entry.body).fleet_name for each in told_of):
        raise Denied("The decision in force is withheld, so drafting its successor needs an API key.")
    # How many servers it lists is not public. Logging checks the size against them.
    fleet.urls = []
    drafted = decisions.draft_decision(author, fleet, asked.proposal(), asked.replacing)
    return {"body": drafted.content.decode()}


def decide(request: HttpRequest, actor: Actor, name: str) -> Document:
    if "signature" not in OBJECT.validate_json(request.body):
        author_of(actor)
        asked = Proposed.model_validate_json(request.body)
        decision = decisions.decide(actor, _fleet(actor, name), asked.proposal(), replacing=asked.replacing)
        return _logged(actor, decision.entry)
    signed = Signed.model_validate_json(request.body)
    SignedBody.model_validate_json(signed.body)
    sent = log.Draft(signed.body.encode(), signature=signed.signature.replace("\r\n", "\n").encode())
    author = _user(log.signer_of(sent).principal)
    fleet = _fleet(author, name)
    # Signatures are public, so one must not stand in for its author on any other fleet.
    if sent.body.get("fleet") != fleet.reference:
        raise no_such_fleet(name)
    return _logged(author, decisions.log_decision(author, fleet, sent).entry)


def note(request: HttpRequest, actor: Actor) -> Document:
    author_of(actor)
    asked = NOTE.validate_json(request.body)
    if isinstance(asked, Lesson):
        entry = notes.write_lesson(
            actor, _fleet(actor, asked.fleet), notes.Note(asked.text, asked.cites, asked.title)
        )
    else:
        written = notes.Note(asked.text, asked.cites, verdict=asked.verdict)
        entry = notes.respond(actor, Kind(asked.kind), asked.entry, written)
    return _logged(actor, entry)


def _fleet(actor: Actor, name: str) -> Fleet:
    if (fleet := Fleet.objects.live().known_to(Reader.of(actor)).last_named(name)) is None:
        raise no_such_fleet(name)
    return fleet


def _user(name: str) -> User:
    if (user := User.objects.filter(username=name, is_active=True).first()) is None:
        raise Denied(f"{name} has been removed from this site.")
    return user


def _logged(actor: Actor, entry: Entry) -> Document:
    return described(Reader.of(actor).show(entry.body))
