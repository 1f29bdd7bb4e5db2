"""The entries that an entry refers to, and those that refer to it."""

from collections.abc import Iterable
from dataclasses import dataclass

from fleetops.record.indexing import references
from fleetops.record.models import Relation
from fleetops.record.text import MAX_CITES
from fleetops.record.visibility import Reader, VisibleEntry
from fleetops.thread.pages.annotations import AnnotatedEntry, annotate

# A configuration may be cited by thousands of decisions.
MAX_INCOMING = 10
MAX_OUTGOING = MAX_CITES + 1
Edges = Iterable[tuple[str, int]]
LABELS: dict[str, tuple[str, str]] = {
    Relation.CITES: ("Cites", "Cited by"),
    # `replaces` gives the order of logging. A later decision need not supersede the earlier one.
    Relation.REPLACES: ("Logged after", "Followed by"),
    Relation.CORRECTS: ("Corrects", "Corrected by"),
    Relation.SUPERSEDES: ("Supersedes", "Superseded by"),
    Relation.CANCELS: ("Cancels", "Cancelled by"),
    Relation.CHECKS: ("Outcome of", "Outcomes"),
    Relation.REPLIES_TO: ("Replies to", "Replies"),
    Relation.REDACTS: ("Redacts", "Redacted by"),
    Relation.RELEASES: ("Releases", "Released by"),
}


@dataclass(frozen=True)
class ReferenceGroup:
    label: str
    entries: list[AnnotatedEntry]
    more: bool


@dataclass(frozen=True)
class References:
    entry: AnnotatedEntry
    outgoing: dict[str, ReferenceGroup]
    incoming: dict[str, ReferenceGroup]


def references_of(reader: Reader, entry: VisibleEntry) -> References:
    links = reader.links().filter(source=entry.seq).order_by("target").values_list("relation", "target")
    return _load(reader, entry, links, _incoming(reader, entry.seq))


def references_of_draft(reader: Reader, draft: VisibleEntry) -> References:
    return _load(reader, draft, references(draft.body), [])


def _incoming(reader: Reader, seq: int) -> Edges:
    """The latest links to an entry, for each relation."""
    newest_first = reader.links().filter(target=seq).order_by("-relation", "-source")
    links = newest_first.values_list("relation", "source")
    if len(found := list(links[: MAX_INCOMING + 1])) <= MAX_INCOMING:
        return found
    return [link for relation in Relation for link in links.filter(relation=relation)[: MAX_INCOMING + 1]]


def _load(reader: Reader, entry: VisibleEntry, outgoing: Edges, incoming: Edges) -> References:
    """Loads and annotates all the entries at once, since an export does this for every entry."""
    targets, sources = _by_relation(outgoing), _by_relation(incoming)
    seqs = [seq for own in targets.values() for seq in own[:MAX_OUTGOING]]
    seqs += [seq for own in sources.values() for seq in own[:MAX_INCOMING]]
    entries = annotate(reader, [entry, *(reader.entries(seqs).values() if seqs else ())])

    def group(label: str, seqs: list[int], limit: int) -> ReferenceGroup:
        return ReferenceGroup(label, [entries[seq] for seq in sorted(seqs[:limit])], len(seqs) > limit)

    return References(
        entries[entry.seq],
        {relation: group(LABELS[relation][0], own, MAX_OUTGOING) for relation, own in targets.items()},
        {relation: group(LABELS[relation][1], own, MAX_INCOMING) for relation, own in sources.items()},
    )


def _by_relation(links: Edges) -> dict[str, list[int]]:
    seqs: dict[str, list[int]] = {str(relation): [] for relation in LABELS}
    for relation, seq in links:
        seqs[relation].append(seq)
    return {relation: group for relation, group in seqs.items() if group}
