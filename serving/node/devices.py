"""Finds the GPUs that this node may use, with NVIDIA's management library (NVML)."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

import pynvml

from serving.protocol.messages import Gpu

VISIBLE = "CUDA_VISIBLE_DEVICES"


@cache
def _has_driver() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def find_gpus() -> list[Gpu]:
    """The GPUs within CUDA_VISIBLE_DEVICES. A GPU that does not respond is left out."""
    if not _has_driver():
        return []
    gpus = []
    with suppress(pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):
                gpus.append(_describe(pynvml.nvmlDeviceGetHandleByIndex(index), str(index)))
    if (listed := os.environ.get(VISIBLE)) is None:
        return gpus
    visible: list[Gpu] = []
    for name in map(str.strip, listed.split(",")):
        named = [
            gpu for gpu in gpus if name == gpu.selector or (name[:4] == "GPU-" and gpu.id.startswith(name))
        ]
        if name.startswith("MIG-"):
            with suppress(pynvml.NVMLError):
                named = [_describe(pynvml.nvmlDeviceGetHandleByUUID(name), name)]
        # As in CUDA, the list ends at its first invalid entry.
        if len(named) != 1 or named[0] in visible:
            break
        visible += named
    return visible


def environment_for(gpus: Iterable[Gpu]) -> dict[str, str]:
    """The variables with which a process sees only these GPUs. NVML numbers them in PCI bus order."""
    return {VISIBLE: ",".join(gpu.selector for gpu in gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def pids_using(gpu_ids: Iterable[str]) -> set[int]:
    pids: set[int] = set()
    for gpu_id in gpu_ids if _has_driver() else ():
        with suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu_id)
            pids.update(process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
    return pids


def _describe(handle: object, selector: str) -> Gpu:
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    gpu = Gpu(
        id=pynvml.nvmlDeviceGetUUID(handle),
        name=pynvml.nvmlDeviceGetName(handle),
        selector=selector,
        memory_bytes=memory.total,
        free_bytes=memory.free,
    )
    # A MIG slice has none of these, and some cards lack one.
    with suppress(pynvml.NVMLError):
        gpu.busy_percent = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
    with suppress(pynvml.NVMLError):
        gpu.temperature_c = pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)
    with suppress(pynvml.NVMLError):
        gpu.power_w = round(pynvml.nvmlDeviceGetPowerUsage(handle) / 1000)
    return gpu
