"""What a keeper is told by whatever starts it."""

import hmac
import os
import sys
from pathlib import Path

from pydantic import BaseModel

from serving.protocol.messages import SealedSpec
from serving.system.processes import MARK_VARIABLE, ROSTER_VARIABLE

# -P keeps the working directory off the import path.
PYTHON = (sys.executable, "-P", "-m")
SITE_SECRETS = ("REDIS_URL", "DATABASE_URL", "FLEETOPS_API_KEY")


class HealthCheckTimes(BaseModel):
    probe_interval_s: float = 1
    # Between real probes of a replica that has no work.
    idle_s: float = 60
    back_off_s: float = 1
    # How long a replica may go unanswering, once loaded, before another is tried in its place.
    silence_s: float = 60
    stop_s: float = 10
    gpu_memory_s: float = 60


class AgentSettings(BaseModel):
    node: str
    identity: str = ""
    # Where the routers reach its replicas.
    address: str = "127.0.0.1"
    socket: Path
    roster: Path
    log_folder: Path
    allow_commands: bool = False
    # On the site's own host, where commands are run if the site has sealed them with this file.
    seal_file: Path | None = None
    engine_command: tuple[str, ...] = (*PYTHON, "serving.engine")
    patience: HealthCheckTimes = HealthCheckTimes()

    def allows(self, order: SealedSpec) -> bool:
        if not order.runs_code or self.allow_commands:
            return True
        seal = self.seal_file and order.seal_with(self.seal_file.read_bytes().strip())
        return bool(seal and hmac.compare_digest(order.seal.encode(), str(seal).encode()))


def replica_environment(settings: AgentSettings, mark: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in SITE_SECRETS}
    return inherited | {MARK_VARIABLE: mark, ROSTER_VARIABLE: str(settings.roster)}
