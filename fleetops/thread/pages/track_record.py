"""A fleet's latest decisions that have an outcome. Only the site's measured verdicts are counted."""

from dataclasses import dataclass

from fleetops.record.models import Relation
from fleetops.record.visibility import Reader
from fleetops.thread.pages.annotations import AnnotatedEntry, annotate

MAX_DECISIONS = 8


@dataclass(frozen=True)
class TrackRecord:
    # Newest first.
    decisions: list[AnnotatedEntry]

    @property
    def verdicts(self) -> list[str]:
        return [each.outcome.body["verdict"] for each in self.decisions if each.outcome]

    @property
    def judged(self) -> int:
        return len(self.verdicts) - self.verdicts.count("unclear")

    @property
    def right(self) -> int:
        return self.verdicts.count("right")


def track_record_of(reader: Reader, fleet_id: str) -> TrackRecord:
    checks = reader.links().filter(relation=Relation.CHECKS, source__fleet_id=fleet_id)
    seqs = list(checks.values_list("target", flat=True).distinct().order_by("-target")[:MAX_DECISIONS])
    decisions = annotate(reader, reader.entries(seqs).values())
    return TrackRecord([each for seq in seqs if (each := decisions[seq]).outcome or each.opinions])
