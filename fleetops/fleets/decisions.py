"""Logging a decision, which is the only way that a fleet's size changes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fleetops.access.models import Scope, User
from fleetops.access.permissions import require
from fleetops.errors import Refusal
from fleetops.fleets.models import Decision, Fleet
from fleetops.record import log
from fleetops.record.models import Kind

MAX_REPLICAS = 1000
MAX_TEXT_BYTES = 64 * 1024
MAX_CITES = 100
# Control characters, and what Python makes of bytes that are not UTF-8.
NOT_TEXT = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]")


@dataclass(frozen=True)
class Proposal:
    replicas: int
    why: str
    cites: Sequence[int] = ()

    @property
    def text(self) -> str:
        # A browser sends a textarea's lines with CRLF.
        return self.why.replace("\r\n", "\n").replace("\r", "\n").strip()

    def check(self, listed_servers: int) -> None:
        if not 0 <= self.replicas <= MAX_REPLICAS:
            raise Refusal(f"A fleet has from 0 to {MAX_REPLICAS} replicas, not {self.replicas}.")
        if 0 < listed_servers < self.replicas:
            raise Refusal(f"The fleet's URLs allow a size of at most {listed_servers}, not {self.replicas}.")
        if not self.text:
            raise Refusal("A decision needs its reason. Say why, for whoever inherits the fleet.")
        if stray := NOT_TEXT.search(self.text):
            raise Refusal(f"The reason holds {stray[0]!a}, which is not text. Write it as plain UTF-8.")
        if len(self.text.encode()) > MAX_TEXT_BYTES:
            raise Refusal(f"The reason is over the limit of {MAX_TEXT_BYTES // 1024} KiB. Shorten it.")
        if len(self.cites) > MAX_CITES:
            raise Refusal(f"A decision cites at most {MAX_CITES} entries.")
        for seq in self.cites:
            if not log.published().filter(seq=seq).exists():
                raise Refusal(f"There is no entry {seq} to cite. The thread shows each entry's number.")


class Overtaken(Refusal):
    pass


def decide(author: User, fleet: Fleet, proposal: Proposal, *, replacing: int | None = None) -> Decision:
    """`replacing` is the decision that the author saw; if another has come since, nothing is logged."""
    require(author, Scope.DECIDE, fleet.id)
    proposal.check(len(fleet.urls))
    with log.appending():
        if not Fleet.objects.live().filter(id=fleet.id).exists():
            raise Refusal(f"The fleet {fleet} has been removed. Add it again to decide on it.")
        previous = fleet.decisions.order_by("entry_id").last()
        if previous and replacing not in (None, previous.entry_id):
            if _repeats(previous, author, proposal):
                return previous
            raise Overtaken(
                f"{previous.entry.content['author']['name']} set this fleet to {previous.floor} in entry "
                f"{previous.entry_id} while you wrote. Read that, and send yours again if it still holds."
            )
        decision = Decision(fleet=fleet, floor=proposal.replicas, ceiling=proposal.replicas)
        details = {
            "size": decision.size,
            "previous_size": previous.size if previous else None,
            "replaces": previous.entry.digest if previous else None,
            "cites": sorted({fleet.configuration_id, *proposal.cites}),
        }
        decision.entry = log.append(
            Kind.DECISION, details, author=author, fleet=fleet.reference, text=proposal.text
        )
        decision.save(force_insert=True)
    return decision


def _repeats(decision: Decision, author: User, proposal: Proposal) -> bool:
    """True for the second half of a double click."""
    content = decision.entry.content
    logged = (content["author"]["name"], decision.floor, content["text"])
    return logged == (author.username, proposal.replicas, proposal.text)
