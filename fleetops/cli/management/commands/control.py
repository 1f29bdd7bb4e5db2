"""`fleetops control`."""

from typing import Any

from fleetops.cli import base
from fleetops.supervisor.tiers import run_control


class Command(base.Command):
    help = "Run only the controller and the sizing tasks, until Ctrl-C. Several may run; they take turns."
    example = "control"

    def handle(self, *args: Any, **options: Any) -> None:
        base.require_site()
        run_control()
