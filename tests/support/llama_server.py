"""A real llama-server, on a tiny model with random weights."""

import shutil
import socket
import subprocess

from benchmarks.random_model import CONTEXT as CONTEXT
from benchmarks.random_model import make_gguf as make_gguf

PROGRAM = shutil.which("llama-server")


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
