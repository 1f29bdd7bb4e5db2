"""What the control loop asks of a node, and what the node reports back."""

import hashlib
import hmac
import json
from enum import StrEnum

from pydantic import BaseModel

from serving.weights import ModelSource
from serving.weights import Task as Task

MAX_SLOTS = 4096
# 140 GB at 20 MB a second.
START_TIMEOUT_S = 7200
PHASES = ("placement", "process", "imports", "download", "weights", "warm-up")


class ReplicaState(StrEnum):
    STARTING = "starting"
    READY = "ready"
    EJECTED = "ejected"
    DRAINING = "draining"
    STOPPED = "stopped"


class StartKind(StrEnum):
    FRESH = "fresh"
    FORKED = "forked"


class RuntimeKind(StrEnum):
    """How a node runs a replica."""

    ENGINE = "engine"
    COMMAND = "command"
    # A server that runs elsewhere. The node only checks its health.
    EXTERNAL = "external"


class ReplicaSpec(BaseModel):
    """What a replica runs, and with which resources."""

    task: Task = Task.GENERATE
    slots: int = 0
    model: ModelSource | None = None
    command: list[str] = []
    upstream_model: str = ""
    kv_cache_bytes: int | None = None
    gpus: int = 0
    # As the fleet states it.
    memory_bytes: int | None = None

    @property
    def runtime(self) -> RuntimeKind:
        """Derived here alone, because state files and the digests of running replicas have no such field."""
        if self.command:
            return RuntimeKind.COMMAND
        return RuntimeKind.ENGINE if self.model else RuntimeKind.EXTERNAL

    @property
    def is_launched(self) -> bool:
        return self.runtime != RuntimeKind.EXTERNAL

    @property
    def runs_code(self) -> bool:
        return bool(self.command or (self.model and self.model.trust_remote_code))

    @property
    def digest(self) -> str:
        return self._digest(*ReplicaSpec.model_fields)

    @property
    def setup(self) -> str:
        """Replicas that differ only in their slots or memory share a standby, and start alike."""
        return self._digest("task", "model", "command", "gpus")

    def seal_with(self, secret: bytes) -> str:
        return hmac.new(secret, self._json("model", "command"), "sha256").hexdigest()

    def _digest(self, *fields: str) -> str:
        return hashlib.sha256(self._json(*fields)).hexdigest()[:16]

    def _json(self, *fields: str) -> bytes:
        # Without defaults, so that a field that a later version adds replaces no replica.
        stated = self.model_dump(mode="json", include=set(fields), exclude_defaults=True)
        return json.dumps(stated, sort_keys=True).encode()


class SealedSpec(ReplicaSpec):
    """By itself, an order to keep a standby."""

    # Shows the site's own node that the site asked for this code, and not someone else who can reach Redis.
    seal: str = ""


class StartCommand(SealedSpec):
    replica_id: str
    fleet_name: str
    fleet_id: str = ""
    # Of a listed server.
    url: str = ""
    # What a launched replica demands of its callers.
    key: str = ""
    gpu_ids: list[str] = []
    # On each of those; None for all of it.
    granted_bytes: int | None = None
    standby: bool = False
    timeout_s: float = START_TIMEOUT_S
    # By Redis's clock, which is the one that all hosts share.
    ordered_at: float | None = None


class NodeCommand(BaseModel):
    """What a task tells the keeper, as a line of JSON."""

    start: list[StartCommand] = []
    stop: list[str] = []
    standbys: list[SealedSpec] | None = None
    leave: bool = False
    sent_at: float | None = None


class LaunchConfig(BaseModel):
    """What a replica's process reads from its standard input."""

    order: StartCommand
    socket_fd: int
    # The built-in engine's on the node, this one included.
    replicas: int = 1
    # What a fork must add to its standby's.
    environment: dict[str, str] = {}


class EjectionReport(BaseModel):
    at: float
    reason: str


class ColdStart(BaseModel):
    seconds: float
    kind: StartKind
    # None for a phase that the engine hides.
    phases: dict[str, float | None]


class ReplicaReport(BaseModel):
    state: ReplicaState = ReplicaState.STARTING
    reason: str = ""
    url: str = ""
    pid: int | None = None
    model: str = ""
    device: str = ""
    # The built-in engine's own account of how it runs the model.
    engine: str = ""
    first_answer_at: float | None = None
    cold_start: ColdStart | None = None
    # The end of its log, if it failed to start. Later lines could hold a prompt.
    log: str = ""
    # The latest few: one may be over before the control loop has looked.
    ejections: list[EjectionReport] = []


class Gpu(BaseModel):
    id: str
    name: str
    # What CUDA_VISIBLE_DEVICES calls it.
    selector: str
    memory_bytes: int
    free_bytes: int
    # None where the driver does not say.
    busy_percent: int | None = None
    temperature_c: int | None = None
    power_w: int | None = None


class ResourceUsage(BaseModel):
    """Of a replica's process, and all that it has started."""

    # 100 for each core. None until it has been looked at twice.
    cpu_percent: float | None = None
    # Resident, with what it shares with a standby.
    memory_bytes: int = 0


class StandbyReport(BaseModel):
    pid: int | None = None
    ready: bool = False
    # Why replicas start fresh instead.
    fault: str = ""
    memory_bytes: int = 0
    # The part that it shares with no replica.
    private_bytes: int = 0


class NodeReport(BaseModel):
    at: float
    # Tells a node that has restarted from another that has taken its name.
    identity: str = ""
    version: str = ""
    # Of Redis's.
    clock_ahead_s: float = 0
    address: str = ""
    cores: int = 0
    memory_bytes: int = 0
    free_bytes: int = 0
    cpu_percent: float | None = None
    gpus: list[Gpu] = []
    allows_commands: bool = False
    # When it was told to stop.
    leaving_since: float | None = None
    replicas: dict[str, ReplicaReport] = {}
    loads: dict[str, ResourceUsage] = {}
    standbys: dict[str, StandbyReport] = {}
    standbys_ordered: list[str] = []
