"""A test's handle on a paced replica."""

import atexit
import json
import shlex
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from tests.support.http import CLIENT

COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("paced_replica.py")))


def paced_command(**behaviour):
    """For `fleet add --command`."""
    return shlex.join([*COMMAND, "--port", "{port}", "--behaviour", json.dumps(behaviour)])


def tell(url, **behaviour):
    """Change what the replica at a URL does, and return what it has seen."""
    return CLIENT.post(url.removesuffix("/v1") + "/tell", json=behaviour).json()


def empty_model(folder):
    """Enough for `fleet add`, where the engine is the paced replica."""
    folder.mkdir()
    for name in ("config.json", "tokenizer.json"):
        (folder / name).write_text("{}")
    (folder / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    return folder


@cache
def forker():
    process = subprocess.Popen([*COMMAND, "--fork"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.__exit__, None, None, None)
    return process


class StandIn:
    def __init__(self, host="127.0.0.1", **behaviour):
        print(json.dumps([host, behaviour]), file=forker().stdin, flush=True)
        pid, port = map(int, forker().stdout.readline().split())
        self.process, self.url = psutil.Process(pid), f"http://{host}:{port}/v1"

    def tell(self, **behaviour):
        tell(self.url, **behaviour)

    @property
    def seen(self):
        return tell(self.url)

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()
