"""A fake of NVIDIA's management library (NVML)."""

from types import SimpleNamespace

import pynvml

from serving.node import devices

GIB = 2**30


def _not_supported(gpu):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def fake_gpus(monkeypatch, count):
    """Returns the fake GPUs. A test may change their `free` and `users`."""
    gpus = [
        SimpleNamespace(id=f"GPU-{at}{at}aa", total=80 * GIB, free=80 * GIB, users=[]) for at in range(count)
    ]
    answers = {
        "GetCount": lambda: count,
        "GetHandleByIndex": gpus.__getitem__,
        "GetHandleByUUID": {gpu.id: gpu for gpu in gpus}.__getitem__,
        "GetUUID": lambda gpu: gpu.id,
        "GetName": lambda gpu: "H100",
        "GetMemoryInfo": lambda gpu: gpu,
        "GetUtilizationRates": lambda gpu: SimpleNamespace(gpu=87),
        "GetTemperature": lambda gpu, sensor: 61,
        "GetPowerUsage": _not_supported,
        "GetComputeRunningProcesses": lambda gpu: [SimpleNamespace(pid=pid) for pid in gpu.users],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvmlDevice{name}", answer)
    monkeypatch.setattr(devices, "_has_driver", lambda: True)
    monkeypatch.delenv(devices.VISIBLE, raising=False)
    return gpus
