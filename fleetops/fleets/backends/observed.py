"""`--observed`: something else runs the replicas and routes to them. The site only keeps the record."""

from typing import TYPE_CHECKING, Any, Self

from fleetops.fleets.backends.base import REVISION, Backend, Flag

if TYPE_CHECKING:
    from fleetops.fleets.models import Fleet


class Observed(Backend, frozen=True, kw_only=True, tag="observed"):
    launched_here = routed_here = metered_here = False
    flags = {
        "observed": Flag(
            "--observed", "something else runs it and routes to it; only keep its record", action="store_true"
        ),
        "revision": REVISION,
    }

    @classmethod
    def select(cls, value: bool, fleet: "Fleet") -> Self:
        return cls()

    def listing(self) -> dict[str, Any]:
        return {"observed": True}
