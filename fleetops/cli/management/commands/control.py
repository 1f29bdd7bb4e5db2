from typing import Any

from fleetops.cli import base
from fleetops.supervisor.tiers import run_control


class Command(base.Command):
    help = "Run only the control loop and the sizing, until Ctrl-C. Several may run, and they take turns."
    example = "control"

    def handle(self, *args: Any, **options: Any) -> None:
        base.require_site()
        run_control()
