"""Logging a decision, which is the only way that a fleet's size changes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from django.db.models import F, Q
from django.utils import timezone

from fleetops.access.models import Scope
from fleetops.access.permissions import ADMINISTER, Actor, author_of, require
from fleetops.errors import Refusal
from fleetops.fleets.models import DEFAULT_RULES, Decision, Fleet
from fleetops.fleets.nudging import nudge_on_commit
from fleetops.record import log
from fleetops.record.models import Entry, Kind
from fleetops.record.reading import Reader
from fleetops.record.text import checked_cites, checked_line, checked_text
from fleetops.times import rfc3339

MAX_REPLICAS = 1000
MAX_REJECTED = 10
MAX_CANCELLED = 50
MAX_LINE_LENGTH = 1000
QUEUE_TARGETS_S = (0.001, 3600)
FURTHEST_AHEAD = timedelta(days=366)

# Turns a body into its author's signature of it.
Sign = Callable[[bytes], bytes]


@dataclass(frozen=True)
class Proposal:
    # The floor, where there is a ceiling.
    replicas: int
    why: str
    cites: Sequence[int] = ()
    # The options that lost, each with why.
    rejected: Sequence[str] = ()
    prediction: str = ""
    removes: bool = False
    ceiling: int | None = None
    queue_target_s: float = DEFAULT_RULES.queue_target_s
    begins: datetime | None = None
    ends: datetime | None = None
    # Decisions that have yet to begin, and now never will.
    cancels: Sequence[int] = ()
    # Over its first cycle: the mean of replicas, and the requests that wait less than the target.
    expected_replicas: float | None = None
    expected_within_percent: float | None = None

    @property
    def size(self) -> dict[str, int]:
        return {"floor": self.replicas, "ceiling": self.replicas if self.ceiling is None else self.ceiling}

    def stated(self) -> dict[str, Any]:
        """The fields of a body that are the author's own words. It needs no site."""
        floor, ceiling = self.size.values()
        for count in (floor, ceiling):
            if not 0 <= count <= MAX_REPLICAS:
                raise Refusal(f"A fleet has from 0 to {MAX_REPLICAS} replicas, not {count}.")
        if floor > ceiling:
            raise Refusal(f"The floor of {floor} is above the ceiling of {ceiling}.")
        if not QUEUE_TARGETS_S[0] <= self.queue_target_s <= QUEUE_TARGETS_S[1]:
            raise Refusal(f"The queue-time target goes from 1 ms to an hour, not {self.queue_target_s:g} s.")
        if any(time and abs(time - timezone.now()) > FURTHEST_AHEAD for time in (self.begins, self.ends)):
            raise Refusal("A decision's times lie within a year from now.")
        if self.begins and self.ends and self.ends < self.begins + timedelta(seconds=1):
            raise Refusal("The decision would end before it begins.")
        if len(self.cancels) > MAX_CANCELLED or not all(0 < seq < 2**53 for seq in self.cancels):
            raise Refusal(
                f"A decision cancels up to {MAX_CANCELLED} others, given by their entries' numbers."
            )
        if len(self.rejected) > MAX_REJECTED:
            raise Refusal(f"A decision lists at most {MAX_REJECTED} options that lost.")
        if self.removes and (ceiling or self.begins or self.ends):
            raise Refusal("A fleet that is removed has no replicas, from then on.")
        return {
            "text": checked_text(self.why, "The reason"),
            "size": self.size,
            "queue_target_s": round(float(self.queue_target_s), 3),
            "from": _stated_time(self.begins),
            "until": _stated_time(self.ends),
            "cancels": sorted(set(self.cancels)),
            "rejected": [
                checked_line(each, "An option that lost", MAX_LINE_LENGTH) for each in self.rejected
            ],
            "prediction": self._predicted(),
            "removes": self.removes,
        }

    def _predicted(self) -> dict[str, Any] | None:
        text = self.prediction.strip() and checked_line(self.prediction, "The prediction", MAX_LINE_LENGTH)
        figures = {}
        for name, value, most, what in (
            ("replicas", self.expected_replicas, 2 * MAX_REPLICAS, "replicas go"),
            ("within_percent", self.expected_within_percent, 100, "percentage within the target goes"),
        ):
            if value is not None:
                if not 0 <= value <= most:
                    raise Refusal(f"The expected {what} from 0 to {most}, not {value:g}.")
                figures[name] = round(float(value), 2)
        return {"text": text, **figures} if text or figures else None

    def flags(self) -> list[str]:
        """What `decide` takes to propose the same."""
        stated, (floor, ceiling) = self.stated(), self.size.values()
        flags = [f"--fixed={floor}"] if floor == ceiling else [f"--floor={floor}", f"--ceiling={ceiling}"]
        flags += [f"--queue-target={stated['queue_target_s']:.7g}s"]
        flags += [f"--{word}={stated[word]}" for word in ("from", "until") if stated[word]]
        flags += [f"--cancel={seq}" for seq in self.cancels]
        expected = {"replicas": self.expected_replicas, "within": self.expected_within_percent}
        flags += [f"--expect-{name}={value:g}" for name, value in expected.items() if value is not None]
        flags += [f"--cite={seq}" for seq in self.cites]
        flags += ["--why=" + self.why.replace("\r\n", "\n")]
        flags += [f"--rejected={option}" for option in self.rejected]
        return flags + [f"--predict={self.prediction}"] * bool(self.prediction)


class Overtaken(Refusal):
    pass


def decide(
    actor: Actor,
    fleet: Fleet,
    proposal: Proposal,
    *,
    replacing: int | None = None,
    sign: Sign | None = None,
) -> Decision:
    """`replacing` is the decision that the author saw; by default, the one in force as this is called."""
    # Before drafting, whose refusals tell of the fleet, and before anyone is asked for a passphrase.
    require(actor, Scope.DECIDE, fleet.id)
    fleet.refresh_from_db()
    return log_decision(actor, fleet, signed(draft_decision(actor, fleet, proposal, replacing), sign))


def signed(draft: log.Draft, sign: Sign | None) -> log.Draft:
    """Call it outside `appending`: it may wait for a passphrase."""
    return replace(draft, signature=sign(draft.content)) if sign else draft


def draft_decision(
    actor: Actor, fleet: Fleet, proposal: Proposal, replacing: int | None = None, salt: str = ""
) -> log.Draft:
    """Checks no scope, and changes nothing."""
    stated = proposal.stated()
    if 0 < len(fleet.urls) < (ceiling := proposal.size["ceiling"]):
        raise Refusal(f"The fleet's URLs allow a size of at most {len(fleet.urls)}, not {ceiling}.")
    latest = Decision.objects.filter(fleet_id=fleet.id).order_by("entry_id").last()
    previous = latest
    if latest and replacing is not None:
        previous = fleet.decisions.filter(entry__seq=replacing).first()
    earlier = previous and fleet.decisions.filter(entry__lte=previous.entry_id).in_force(timezone.now())[0]
    details = {
        **stated,
        "previous_size": earlier.size if earlier else None,
        "replaces": previous.entry.digest if previous else None,
        "cites": sorted(
            {fleet.configuration_id, *checked_cites(set(proposal.cites) - {fleet.configuration_id})}
        ),
    }
    draft = fleet.draft(Kind.DECISION, details, author=author_of(actor), text=details.pop("text"), salt=salt)
    if latest and previous != latest and not draft.logged():
        raise _overtaken(actor, latest)
    if proposal.ends and proposal.ends <= timezone.now() and not draft.logged():
        raise Refusal(f"The decision would end at {stated['until']}, which has passed. Times are in UTC.")
    return draft


def log_decision(actor: Actor, fleet: Fleet, draft: log.Draft) -> Decision:
    """Logs a draft only if drafting it now would give the same bytes, so it may come from anywhere."""
    require(actor, Scope.DECIDE, fleet.id)
    with log.appending():
        if (entry := draft.logged()) and (repeated := fleet.decisions.filter(entry=entry).first()):
            return repeated
        fleet.refresh_from_db()
        if fleet.removed_at:
            raise Refusal(f"The fleet {fleet} has been removed. Add it again to decide on it.")
        if fleet.own_key_required and not draft.signature:
            raise Refusal(f"A decision on {fleet} must be signed with its author's own key. Add --key FILE.")
        body = draft.body
        latest = fleet.decisions.order_by("entry_id").last()
        if latest and body["replaces"] != latest.entry.digest:
            raise _overtaken(actor, latest)
        proposal = _proposal_in(body)
        fresh = draft_decision(actor, fleet, proposal, salt=body["salt"])
        if fresh.content != draft.content:
            raise Overtaken(
                "This is not the body that the site drafts now: the fleet has changed. Send it again."
            )
        if proposal.removes:
            require(actor, ADMINISTER)
        scheduled = fleet.decisions.scheduled(timezone.now()).values_list("entry_id", flat=True)
        if unknown := set(proposal.cancels) - set(scheduled):
            raise Refusal(f"Entry {min(unknown)} is not a decision on {fleet} that has yet to begin.")
        entry = log.append(replace(fresh, signature=draft.signature))
        nudge_on_commit()
        return put_in_force(fleet, entry, body, timezone.now())


def put_in_force(fleet: Fleet, entry: Entry, body: Mapping[str, Any], now: datetime) -> Decision:
    begins, ends = _times_in(body)
    if body.get("removes"):
        fleet.removed_at = now
        fleet.save()
    # It cancels one for the same time too. Each then ends as it begins.
    cancelled = Q(entry__in=body.get("cancels", ())) | Q(begins_at=begins)
    fleet.decisions.scheduled(now).filter(cancelled).update(ends_at=F("begins_at"))
    # Never before the last began, or a clock that is stepped back would leave that one in force.
    lasting = fleet.decisions.filter(timed=False).order_by("begins_at").last()
    return fleet.decisions.create(
        entry=entry,
        **body["size"],
        queue_target_s=body["queue_target_s"],
        timed=bool(begins or ends),
        begins_at=max(filter(None, (now, begins, lasting.begins_at if lasting else None))),
        ends_at=ends,
    )


def _times_in(body: Mapping[str, Any]) -> list[datetime | None]:
    return [datetime.fromisoformat(body[name]) if body.get(name) else None for name in ("from", "until")]


def _stated_time(time: datetime | None) -> str | None:
    return rfc3339(time) if time else None


def _proposal_in(body: dict[str, Any]) -> Proposal:
    predicted = body["prediction"] or {}
    begins, ends = _times_in(body)
    return Proposal(
        replicas=body["size"]["floor"],
        ceiling=body["size"]["ceiling"],
        why=body["text"],
        prediction=predicted.get("text", ""),
        expected_replicas=predicted.get("replicas"),
        expected_within_percent=predicted.get("within_percent"),
        begins=begins,
        ends=ends,
        **{name: body[name] for name in ("cites", "rejected", "removes", "queue_target_s", "cancels")},
    )


def _overtaken(actor: Actor, latest: Decision) -> Overtaken:
    shown = Reader.of(actor).entry(latest.entry_id)
    change = "another was logged"
    if shown and shown.body:
        change = f"{shown.body['author']['name']} set this fleet to {latest.floor}"
        change += f" to {latest.ceiling}" * (latest.ceiling > latest.floor)
    return Overtaken(
        f"The decision that you meant to replace has changed: {change} in entry {latest.entry_id}. "
        "Read that, and send yours again if it still holds."
    )
