"""What a fleet's replicas are, and what each needs of a node."""

from django.conf import settings

from fleetops.fleets.models import Fleet
from serving.policy.placement import ResourceRequest
from serving.protocol.messages import ReplicaSpec, SealedSpec, Task
from serving.weights import ModelSource

# Beside its weights and cache: a process's own, and on a GPU also CUDA's and a step's.
CPU_OVERHEAD_BYTES, GPU_OVERHEAD_BYTES = 2**28, 3 * 2**29
# The engine keeps a fifth of its room free of cache.
CACHE_ROOM = 1.25


def replica_spec_of(fleet: Fleet) -> ReplicaSpec:
    if fleet.urls:
        # Only the routers count a listed server's slots, so changing them replaces nothing.
        return ReplicaSpec(task=Task(fleet.task), upstream_model=fleet.upstream_model)
    source = ModelSource(fleet.model, fleet.revision, fleet.trust_remote_code, fleet.model_stamp)
    return ReplicaSpec(
        task=Task(fleet.task),
        slots=0 if fleet.command else fleet.slots,
        model=None if fleet.command else source,
        command=fleet.command,
        upstream_model=fleet.upstream_model,
        kv_cache_bytes=fleet.kv_cache_bytes or None,
        gpus=fleet.gpus or 0,
        memory_bytes=fleet.memory_bytes or None,
    )


def sealed(recipe: ReplicaSpec) -> SealedSpec:
    seal = recipe.seal_with(settings.SECRET_KEY.encode()) if recipe.runs_code else ""
    return SealedSpec(**dict(recipe), seal=seal)


def resource_request_of(fleet: Fleet) -> ResourceRequest:
    recipe = replica_spec_of(fleet)
    least, wanted = fleet.memory_bytes, recipe.memory_bytes
    if recipe.model and not wanted and recipe.gpus:
        least = fleet.weight_bytes + GPU_OVERHEAD_BYTES + round(fleet.kv_cache_bytes * CACHE_ROOM)
        wanted = least + (0 if fleet.kv_cache_bytes else round(fleet.slots * fleet.slot_bytes * CACHE_ROOM))
    elif recipe.model and not wanted:
        least = fleet.weight_bytes + CPU_OVERHEAD_BYTES + fleet.kv_cache_bytes
        # Forks share their standby's weights.
        wanted = least - fleet.weight_bytes * fleet.standby
    return ResourceRequest(recipe.gpus, least, wanted, recipe.runs_code, recipe.setup)
