"""Times `./scripts/up` to its first token in a fresh clone, cold and warm, against plain transformers.

Needs only the standard library, since making the environment is part of what it times.
"""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

ROOT = Path(__file__).resolve().parent.parent
MESSAGES = [{"role": "user", "content": "Say hello."}]
PEER = f"""
from transformers import pipeline
pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct")({MESSAGES}, max_new_tokens=1)
print("token", flush=True)
"""


def first_token(api: str, key: str) -> None:
    body = json.dumps({"model": "demo", "messages": MESSAGES, "max_tokens": 1}).encode()
    request = Request(f"{api}/chat/completions", body, {"Authorization": f"Bearer {key}"})
    with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
        if json.load(response)["usage"]["completion_tokens"] != 1:
            raise SystemExit("The answer had no token.")


def time_up(clone: Path, environment: dict[str, str], key: str = "") -> tuple[float, str]:
    """Prints each of `up`'s lines with its time, except those with secrets."""
    started = time.monotonic()
    command = [str(clone / "scripts/up"), "--bind", "127.0.0.1:0"]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as up:
        try:
            printed = ""
            for line in up.stdout or []:
                printed += line
                if re.match(r"Installing|Making|Getting|Starting|fleetops is up", line):
                    print(f"{time.monotonic() - started:7.1f} s  {line.strip()}")
                if line.startswith("fleetops is up"):
                    break
            else:
                raise SystemExit(printed)
            key = key or re.findall(r"API key +(\S+)", printed)[0]
            first_token(re.findall(r"API +(http\S+)", printed)[0], key)
            return time.monotonic() - started, key
        finally:
            up.send_signal(signal.SIGINT)
            up.communicate()


def time_peer(clone: Path, environment: dict[str, str]) -> float:
    started = time.monotonic()
    command = [str(clone / ".venv/bin/python"), "-c", PEER]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as peer:
        if next(iter(peer.stdout or []), "") != "token\n":
            raise SystemExit("transformers gave no token.")
        return time.monotonic() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        clone = Path(folder, "clone")
        subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
        environment = os.environ | {
            "FLEETOPS_HOME": f"{folder}/home",
            "HF_HOME": f"{folder}/models",
            "PIP_NO_CACHE_DIR": "1",
        }
        first_s, key = time_up(clone, environment)
        print(f"First run: {first_s:.1f} s")
        for _ in range(3):
            second_s, _ = time_up(clone, environment, key)
            peer_s = time_peer(clone, environment)
            print(
                f"Second run: {second_s:.1f} s; transformers: {peer_s:.1f} s; ratio {second_s / peer_s:.2f}"
            )


if __name__ == "__main__":
    main()
