"""A test's handle on a paced replica."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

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


class StandIn:
    def __init__(self, host="127.0.0.1", **behaviour):
        command = [*COMMAND, "--host", host, "--port", "0", "--behaviour", json.dumps(behaviour)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        with self.process.stdout:
            self.url = f"http://{host}:{int(self.process.stdout.readline())}/v1"

    def tell(self, **behaviour):
        tell(self.url, **behaviour)

    @property
    def seen(self):
        return tell(self.url)

    def kill(self):
        self.process.kill()
        self.process.wait()
