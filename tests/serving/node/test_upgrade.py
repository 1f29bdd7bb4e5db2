"""An upgrade adopts the replicas that version 0.1.0 left running, and stops its services.

The templates are files that 0.1.0 wrote, with variables for process ids, start times and URLs.
"""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path
from string import Template

import psutil
import pytest

from fleetops.supervisor.children import Children
from serving.protocol.messages import ReplicaSpec, Task
from serving.weights import ModelSource

TEMPLATES = Path(__file__).with_name("released")
REPLICA_IDS = {"cmd": "f88ba476295b", "ext": "25d660eed048", "tiny": "b89bde99170a"}
SERVICES = ["beat", "keeper", "redis", "sizing", "web", "worker"]


def released_start_time(pid):
    if not psutil.LINUX:
        return str(psutil.Process(pid).create_time())
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}+{ticks}"


def write_as_released(file, pids, **values):
    for name, pid in pids.items():
        values |= {f"{name}_pid": pid, f"{name}_birth": released_start_time(pid)}
    file.write_text(Template((TEMPLATES / f"{file.name}.template").read_text()).substitute(values))
    return json.loads(file.read_text())


def test_the_replicas_in_a_released_state_file_are_adopted_checked_and_stopped(agent, home, stand_in):
    servers = {name: stand_in() for name in REPLICA_IDS}
    pids = {name: servers[name].process.pid for name in ("cmd", "tiny")}
    urls = {f"{name}_url": server.url for name, server in servers.items()}
    released = write_as_released(home.run / "replicas.json", pids, **urls)

    reports = agent.start().reports()
    assert {name: (reports[each].state, reports[each].pid) for name, each in REPLICA_IDS.items()} == {
        name: ("ready", pids.get(name)) for name in REPLICA_IDS
    }
    for saved, before in zip(json.loads((home.run / "replicas.json").read_text()), released, strict=True):
        assert (saved["mark"], saved["process"]) == (before["mark"], before["process"])
        assert saved["order"].items() >= before["order"].items()

    for name, replica_id in REPLICA_IDS.items():
        servers[name].tell(models_status=500)
        agent.reaches("ejected", replica_id)
        agent.tell(stop=replica_id)
    for name in pids:
        agent.reaches("stopped", REPLICA_IDS[name])
        servers[name].process.wait(30)
    assert servers["ext"].seen


def test_the_services_in_a_released_process_file_are_stopped(home):
    with ExitStack() as stack:
        services = {name: stack.enter_context(subprocess.Popen(["sleep", "600"])) for name in SERVICES}
        for service in services.values():
            stack.callback(service.kill)
        write_as_released(home.run / "processes.json", {name: each.pid for name, each in services.items()})
        children = Children(home)
        assert children.running() == SERVICES
        children.stop_all(10, bool, but="redis")
        assert [name for name, service in services.items() if service.poll() is None] == ["redis"]
        children.stop_all(10, bool)
        assert services["redis"].poll() is not None


@pytest.mark.parametrize(
    ("spec", "digest", "setup", "seal"),
    [
        (
            ReplicaSpec(
                model=ModelSource("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f"),
                slots=8,
                kv_cache_bytes=2**30,
            ),
            *("29dff6124ae04885", "1b1ddd85734da5e8", "d5abbf179e169eb4"),
        ),
        (
            ReplicaSpec(command=["vllm", "serve", "--port", "{port}"], slots=64, gpus=2, memory_bytes=2**34),
            *("3c55c16743f1c132", "84a3b3c690eafc8e", "b62e8aaa0a38f79f"),
        ),
        (
            ReplicaSpec(task=Task.EMBED, slots=4, upstream_model="bge"),
            *("1ad17d6a8a43dc10", "682477b931ec9671", "77325902caca812d"),
        ),
    ],
    ids=["engine", "command", "external"],
)
def test_a_spec_has_the_digests_that_the_release_gave_it(spec, digest, setup, seal):
    """Otherwise an upgrade would replace every replica."""
    assert (spec.digest, spec.setup, spec.seal_with(b"secret")[:16]) == (digest, setup, seal)
