"""Makes the fleets safe after a catch-up that lacked some facts, and tells the operator what to redo."""

from collections.abc import Iterator

from fleetops.access.models import User
from fleetops.fleets.configuration import log_configuration, published
from fleetops.fleets.models import Fleet
from fleetops.record.figures import Level
from fleetops.record.format import SITE
from fleetops.record.models import Body, Kind, Relation
from fleetops.storage import apply_entries

# A public entry of one of these kinds proves that its fleet was not private when it was written.
PROOF_OF_PUBLIC = (Kind.DECISION, Kind.CONFIGURATION, Kind.SHAPE, Kind.COLD_START, Kind.LESSON)


class RestoreWarnings:
    def __init__(self, backup_entries: int) -> None:
        self._later = Body.objects.filter(entry__gt=backup_entries).order_by("entry_id")
        # The kind of each withheld entry whose body could not be recovered.
        self.lost = dict(self._later.filter(content=b"", redacted_by=None).values_list("entry_id", "kind"))
        self._made_private = self._make_doubtful_fleets_private()
        self._removed = apply_entries.remove_fleets_without_decisions()
        configured = self._later.filter(kind=Kind.CONFIGURATION)
        self._source_unknown = [
            fleet
            for fleet in Fleet.objects.live().filter(id__in=configured.values("fleet_id"))
            if apply_entries.runs_another_source(fleet)
            or any(map(apply_entries.changes_source, configured.filter(fleet_id=fleet.id)))
        ]

    def warnings(self) -> Iterator[str]:
        for seq, kind in self.lost.items():
            yield f"Entry {seq} is a withheld {kind}, and its body could not be recovered."
        if Kind.DECISION in self.lost.values():
            yield "A private fleet now has the size of its last recovered decision. Decide again."
        if Kind.CANCELLATION in self.lost.values():
            yield "A decision that was cancelled may be scheduled again. See `status`, and cancel it."
        for fleet in self._made_private:
            yield f"{fleet} may have gone private, so it is private now. `fleet set --level` undoes that."
        for fleet in self._removed:
            yield f"No decision of {fleet} could be recovered, so it counts as removed. Add it again."
        for fleet in self._source_unknown:
            state = (
                "runs what it ran when the backup was made"
                if fleet.backend.routed_here
                else "is only observed"
            )
            yield f"{fleet} {state}. Give it its --model, --command or --url with `fleet set`."
        authors = set(self._later.values_list("author", flat=True)) - {"", SITE}
        if gone := authors - set(User.objects.values_list("username", flat=True)):
            yield f"These authors were added after the backup. Add them again: {', '.join(sorted(gone))}."

    def log_configurations(self) -> None:
        """Logs a configuration for each fleet that no longer matches its latest one on the record."""
        ids = [fleet.id for fleet in self._made_private + self._source_unknown]
        for fleet in Fleet.objects.live().filter(id__in=ids):
            now, logged = published(fleet), fleet.configuration.content
            if (before := {name: logged.get(name, value) for name, value in now.items()}) != now:
                log_configuration(fleet, None, "As it was restored from a backup.", before)

    def _make_doubtful_fleets_private(self) -> list[Fleet]:
        """A lost configuration may have made any fleet private, and publishing cannot be undone."""
        lost = [seq for seq, kind in self.lost.items() if kind == Kind.CONFIGURATION]
        if not lost:
            return []
        since = self._later.filter(entry__gt=max(lost), public=True, kind__in=PROOF_OF_PUBLIC)
        public = since.exclude(backlinks__relation=Relation.RELEASES).values("fleet_id")
        doubtful = list(Fleet.objects.live().exclude(level=Level.PRIVATE).exclude(id__in=public))
        Fleet.objects.filter(id__in=[each.id for each in doubtful]).update(level=Level.PRIVATE)
        return doubtful
