"""A real llama-server, on a tiny model with random weights."""

import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx2
import pytest

from benchmarks.random_model import CONTEXT as CONTEXT
from benchmarks.random_model import make_gguf as make_gguf
from tests.support.http import CLIENT
from tests.support.waiting import wait_for

PROGRAM = shutil.which("llama-server")
needs_llama = pytest.mark.skipif(not PROGRAM, reason="llama-server is not installed")


class LlamaServer:
    def __init__(self, model, *flags):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}/v1"
        address = ("--host", "127.0.0.1", "--port", str(port))
        command = [PROGRAM, "--model", model, *address, "--threads", "1", "--parallel", "2", *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


def answers(url):
    with suppress(httpx2.TransportError):
        return CLIENT.get(url.removesuffix("/v1") + "/health").status_code == 200


@contextmanager
def llama(folder, *flags):
    with LlamaServer(make_gguf(folder / "m.gguf"), *flags) as server:
        wait_for(lambda: answers(server.url))
        yield server.url
