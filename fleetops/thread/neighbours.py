"""The entries that one refers to, and those that refer to it."""

from collections.abc import Iterable
from dataclasses import dataclass

from fleetops.record.models import Relation
from fleetops.record.reading import Reader
from fleetops.record.text import MAX_CITES
from fleetops.thread.annotations import Annotated, annotate

# A configuration may be cited by thousands of decisions.
MAX_INCOMING = 10
MAX_OUTGOING = MAX_CITES + 1
LABELS: dict[str, tuple[str, str]] = {
    Relation.CITES: ("Cites", "Cited by"),
    # The order of logging. A decision that is logged later need not take the earlier one's place.
    Relation.REPLACES: ("Logged after", "Followed by"),
    Relation.CORRECTS: ("Corrects", "Corrected by"),
    Relation.SUPERSEDES: ("Supersedes", "Superseded by"),
    Relation.CANCELS: ("Cancels", "Cancelled by"),
    Relation.CHECKS: ("Checks", "Checked by"),
    Relation.REPLIES_TO: ("Replies to", "Replies"),
    Relation.REDACTS: ("Redacts", "Redacted by"),
    Relation.RELEASES: ("Releases", "Released by"),
}


@dataclass(frozen=True)
class Group:
    label: str
    entries: list[Annotated]
    more: bool


def outgoing(reader: Reader, seq: int) -> dict[str, Group]:
    return grouped(
        reader, reader.links().filter(source=seq).order_by("target").values_list("relation", "target")
    )


def incoming(reader: Reader, seq: int) -> dict[str, Group]:
    """Of each relation the latest, oldest first."""
    links = (
        reader.links().filter(target=seq).values_list("relation", "source").order_by("-relation", "-source")
    )
    found = list(links[: MAX_INCOMING + 1])
    if len(found) > MAX_INCOMING:
        found = [
            link for relation in Relation for link in links.filter(relation=relation)[: MAX_INCOMING + 1]
        ]
    return grouped(reader, found, backwards=True)


def grouped(reader: Reader, links: Iterable[tuple[str, int]], *, backwards: bool = False) -> dict[str, Group]:
    limit = MAX_INCOMING if backwards else MAX_OUTGOING
    seqs: dict[str, list[int]] = {relation: [] for relation in LABELS}
    for relation, seq in links:
        seqs[relation].append(seq)
    shown = reader.entries([seq for group in seqs.values() for seq in group[:limit]])
    entries = annotate(reader, shown.values())
    return {
        str(relation): Group(
            LABELS[relation][backwards], [entries[seq] for seq in sorted(group[:limit])], len(group) > limit
        )
        for relation, group in seqs.items()
        if group
    }
