"""What the control loop asks of a node, and what the node reports back."""

from enum import StrEnum

from pydantic import BaseModel

from serving.weights import ModelSource
from serving.weights import Task as Task


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    EJECTED = "ejected"
    DRAINING = "draining"
    STOPPED = "stopped"


class StartOrder(BaseModel):
    """Launch the built-in engine on `model`, or watch the server that already runs at `url`."""

    replica_id: str
    fleet_name: str
    slots: int
    fleet_id: str = ""
    task: Task = Task.GENERATE
    model: ModelSource | None = None
    url: str = ""
    upstream_model: str = ""
    kv_cache_bytes: int | None = None


class Instruction(BaseModel):
    """What a task tells the keeper, as a line of JSON."""

    start: StartOrder | None = None
    stop: str | None = None


class Launch(BaseModel):
    """What an engine process reads from its standard input."""

    name: str
    model: ModelSource
    slots: int
    socket_fd: int
    # The lowest number that no other replica on the node has; it picks the GPU.
    ordinal: int
    task: Task = Task.GENERATE
    kv_cache_bytes: int | None = None
    # On the node, this one included.
    replicas: int = 1


class Ejection(BaseModel):
    at: float
    reason: str


class Report(BaseModel):
    state: State = State.STARTING
    reason: str = ""
    url: str = ""
    pid: int | None = None
    model: str = ""
    device: str = ""
    # The built-in engine's own account of how it runs the model.
    engine: str = ""
    first_answer_at: float | None = None
    # The latest few: one may be over before the control loop has looked.
    ejections: list[Ejection] = []
