"""What entries that were caught up leave to be put right, and what the operator is told of it."""

from collections.abc import Iterator

from fleetops.access.models import User
from fleetops.fleets.configuration import log_configuration, published
from fleetops.fleets.models import Fleet
from fleetops.record.figures import Level
from fleetops.record.format import SITE
from fleetops.record.models import Body, Kind, Relation
from fleetops.storage import apply_entries

# Each is public only if its fleet's level was not `private` when it was written.
SHOWS_THE_LEVEL = (Kind.DECISION, Kind.CONFIGURATION, Kind.SHAPE, Kind.COLD_START, Kind.LESSON)


class RestoreWarnings:
    def __init__(self, backup_entries: int) -> None:
        self._later = Body.objects.filter(entry__gt=backup_entries).order_by("entry_id")
        # Withheld entries, whose bodies no copy has.
        self.lost = dict(self._later.filter(content=b"", redacted_by=None).values_list("entry_id", "kind"))
        self._hidden = self._hide_what_may_have_gone_private()
        self._sizeless = apply_entries.settle_fleets_without_a_size()
        configured = self._later.filter(kind=Kind.CONFIGURATION)
        self._sourceless = [
            fleet
            for fleet in Fleet.objects.live().filter(id__in=configured.values("fleet_id"))
            if apply_entries.runs_another_source(fleet)
            or any(map(apply_entries.changes_source, configured.filter(fleet_id=fleet.id)))
        ]

    def warnings(self) -> Iterator[str]:
        for seq, kind in self.lost.items():
            yield f"Entry {seq} is a withheld {kind}, and its body could not be recovered."
        if Kind.DECISION in self.lost.values():
            yield "A private fleet has the size of its last decision that is here. Decide again."
        if Kind.CANCELLATION in self.lost.values():
            yield "A decision that was cancelled may be scheduled again. See `status`, and cancel it."
        for fleet in self._hidden:
            yield f"{fleet} may have gone private, so it is private now. `fleet set --level` undoes that."
        for fleet in self._sizeless:
            yield f"No decision of {fleet} could be recovered, so it counts as removed. Add it again."
        for fleet in self._sourceless:
            state = "runs what it ran at the backup" if fleet.backend.routed_here else "is only observed"
            yield f"{fleet} {state}. Give it its --model, --command or --url with `fleet set`."
        authors = set(self._later.values_list("author", flat=True)) - {"", SITE}
        if gone := authors - set(User.objects.values_list("username", flat=True)):
            yield f"These authors were added after the backup. Add them again: {', '.join(sorted(gone))}."

    def restate_configurations(self) -> None:
        """So that the record says what each fleet now is."""
        for fleet in Fleet.objects.live().filter(
            id__in=[each.id for each in self._hidden + self._sourceless]
        ):
            now, stated = published(fleet), fleet.configuration.content
            if (before := {name: stated.get(name, value) for name, value in now.items()}) != now:
                log_configuration(fleet, None, "As it was restored from a backup.", before)

    def _hide_what_may_have_gone_private(self) -> list[Fleet]:
        """A withheld configuration does not say whose it is, and what is published cannot be taken back."""
        lost = [seq for seq, kind in self.lost.items() if kind == Kind.CONFIGURATION]
        if not lost:
            return []
        since = self._later.filter(entry__gt=max(lost), public=True, kind__in=SHOWS_THE_LEVEL)
        shown = since.exclude(backlinks__relation=Relation.RELEASES).values("fleet_id")
        hidden = list(Fleet.objects.live().exclude(level=Level.PRIVATE).exclude(id__in=shown))
        Fleet.objects.filter(id__in=[each.id for each in hidden]).update(level=Level.PRIVATE)
        return hidden
