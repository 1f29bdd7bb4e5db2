"""Starts the engines that queue requests themselves: the batching stand-in, llama-server and vLLM."""

import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.processes import FROM_THIS_CHECKOUT, PYTHON, Server
from benchmarks.random_model import make_gguf
from benchmarks.router.loopback import COMPLETIONS, HOST, accepts, free_port
from benchmarks.router.programs import path_of
from benchmarks.router.upstreams.batching import flags_of
from benchmarks.router.upstreams.steps import Engine
from benchmarks.router.upstreams.wire import MODEL

LLAMA_SLOTS = 2
VLLM_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM_BLOCK_SIZE, VLLM_BLOCKS = 128, 12
VLLM_VARIABLES = {
    # These keep it from contacting anything but the model hub.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    # These fit it on one core.
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def stand_in_command(engine: Engine, *flags: str, port: str = "{port}") -> list[str]:
    module = "benchmarks.router.upstreams.batching"
    return [*PYTHON, module, "--port", port, "--tokens-per-chunk=8", *flags_of(engine), *flags]


def after_a_wait(command: Sequence[str], wait_s: float) -> str:
    """Returns a line for a fleet's --command, whose cold start takes that much longer."""
    return shlex.join(["sh", "-c", f'sleep {wait_s} && exec "$@"', "sh", *command])


@contextmanager
def stand_in(engine: Engine, *flags: str) -> Iterator[int]:
    """Like the others here, yields the port of a server that has answered."""
    port = free_port()
    with _answering(stand_in_command(engine, *flags, port=str(port)), FROM_THIS_CHECKOUT, port):
        yield port


@contextmanager
def llama_server(*flags: str) -> Iterator[int]:
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="router-benchmark-") as folder:
        model = make_gguf(Path(folder, "random.gguf"), width=1024, layers=6)
        command = [
            *(path_of("llama-server"), "--model", str(model), "--alias", MODEL, "--threads", "1"),
            *("--host", HOST, "--port", str(port), "--parallel", str(LLAMA_SLOTS), "--ctx-size", "2048"),
        ]
        with _answering([*command, *flags], {}, port):
            yield port


@contextmanager
def vllm() -> Iterator[int]:
    port = free_port()
    command = [
        *(path_of("vllm"), "serve", VLLM_MODEL, "--served-model-name", MODEL),
        *("--host", HOST, "--port", str(port), "--dtype", "float32", "--enforce-eager"),
        *("--distributed-executor-backend", "uni", "--max-model-len", "1024"),
        *("--block-size", str(VLLM_BLOCK_SIZE), "--num-gpu-blocks-override", str(VLLM_BLOCKS)),
    ]
    for_the_hub = {name: value for name, value in os.environ.items() if name.startswith(("HF_", "SSL_CERT_"))}
    with _answering(command, for_the_hub | VLLM_VARIABLES, port):
        yield port


@contextmanager
def _answering(command: Sequence[str], variables: Mapping[str, str], port: int) -> Iterator[None]:
    with Server(command, variables) as server:
        probe = {"model": MODEL, "prompt": "Hello", "max_tokens": 1}
        server.wait_until(lambda: accepts(port, COMPLETIONS, probe))
        yield
