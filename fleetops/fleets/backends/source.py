"""What runs a fleet: the built-in engine, a command, listed servers, or something that is only observed."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from redis import RedisError

from fleetops.errors import Refusal
from fleetops.fleets.models import Fleet
from fleetops.record.text import checked_line
from serving import footprint
from serving.node import devices
from serving.protocol import node_reports
from serving.protocol.messages import Task
from serving.protocol.redis_clients import connect
from serving.weights import folder_of, obtain

CPU = "CPU"
MAX_COMMAND_LENGTH = 32_000
SHELL_WORDS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}
NO_SOURCE: dict[str, Any] = {
    **dict.fromkeys(("model", "revision", "model_stamp", "upstream_model", "model_name"), ""),
    **dict.fromkeys(("weight_bytes", "slot_bytes"), 0),
    "trust_remote_code": False,
    "observed": False,
    "command": [],
    "urls": [],
}


@dataclass(frozen=True)
class FleetSource:
    """What is left out stays as it is."""

    model: str | None = None
    command: str | None = None
    urls: Sequence[str] = ()
    revision: str | None = None
    upstream_model: str | None = None
    trust_remote_code: bool | None = None
    observed: bool | None = None

    def apply_to(self, fleet: Fleet) -> None:
        """Quick. A model's own fields wait for `fetch`."""
        was_built_in, was_listed = bool(fleet.model), bool(fleet.urls)
        if self.model is not None:
            kept: dict[str, Any] = (
                {"trust_remote_code": fleet.trust_remote_code} if self.model == fleet.model else {}
            )
            vars(fleet).update(NO_SOURCE, model=self.model or " ", **kept)
        elif self.command is not None:
            kept = {"upstream_model": fleet.upstream_model} if fleet.command else {}
            vars(fleet).update(NO_SOURCE, command=_checked_command(self.command), **kept)
        elif self.urls:
            vars(fleet).update({} if was_listed else NO_SOURCE, urls=_checked_urls(self.urls))
        elif self.observed:
            fleet.observed = True
        if fleet.model and not was_built_in:
            fleet.device, fleet.gpus = _expected_device()
        elif fleet.urls and not was_listed:
            fleet.device, fleet.gpus, fleet.memory_bytes = "", None, 0
        elif fleet.command:
            fleet.gpus = fleet.gpus or 0
        if not fleet.model:
            fleet.kv_cache_bytes = 0
        self._apply_details(fleet)

    def fetch(self, fleet: Fleet) -> dict[str, Any]:
        """Downloads the model of a fleet that this has been applied to, and gives the fields that pin it."""
        if not fleet.model or (self.model, self.revision, self.trust_remote_code) == (None, None, None):
            return {}
        revision = self.revision if self.revision is not None else fleet.revision
        task, trusted = Task(fleet.task), fleet.trust_remote_code
        source = obtain(fleet.model.strip(), task, trust_remote_code=trusted, revision=revision)
        folder = folder_of(source)
        return {
            "model": source.location,
            "revision": source.revision,
            "model_stamp": source.stamp,
            "weight_bytes": footprint.weight_bytes(folder),
            "slot_bytes": footprint.slot_bytes(folder) if task == Task.GENERATE else 0,
        }

    def _apply_details(self, fleet: Fleet) -> None:
        if self.upstream_model and (fleet.model or fleet.observed):
            raise Refusal(
                "--upstream-model names the model on another server, so it goes with --url or --command."
            )
        if self.trust_remote_code and not fleet.model:
            raise Refusal("--trust-remote-code is for the built-in engine, so it goes with --model.")
        if self.upstream_model is not None:
            named = self.upstream_model
            fleet.upstream_model = named and checked_line(named, "The upstream model", 1000)
        if self.trust_remote_code is not None:
            fleet.trust_remote_code = self.trust_remote_code
        if self.revision is not None:
            fleet.revision = checked_line(self.revision, "The revision", 200)


def _expected_device() -> tuple[str, int]:
    """A GPU if any node has one."""
    gpus = devices.find_gpus()
    with suppress(RedisError):
        gpus += [
            gpu
            for report in node_reports.read_all(connect(settings.REDIS_URL)).values()
            for gpu in report.gpus
        ]
    return (gpus[0].name, 1) if gpus else (CPU, 0)


def _checked_command(line: str) -> list[str]:
    try:
        # As it is pasted from a manual, with its continued lines.
        words = shlex.split(re.sub(r"\\\r?\n", " ", line))
    except ValueError as error:
        raise Refusal(f"--command cannot be split into words: {str(error).lower()}.") from None
    if len(line) > MAX_COMMAND_LENGTH or not all(re.sub(r"\s", "", word).isprintable() for word in words):
        raise Refusal(f"--command takes up to {MAX_COMMAND_LENGTH:,} characters of text.")
    if not any("{port}" in word for word in words):
        raise Refusal(
            "--command needs {port} where the server is told its port, as in 'vllm serve M --port {port}'."
        )
    if re.match(r"\w+=", words[0]):
        raise Refusal(
            f"--command runs without a shell. To set {words[0].split('=')[0]}, begin it with `env`."
        )
    if used := SHELL_WORDS.intersection(words):
        raise Refusal(f"--command runs without a shell, so {min(used)} would do nothing. Put it in a script.")
    return words


def _checked_urls(urls: Sequence[str]) -> list[str]:
    checked: list[str] = []
    for url in (url.strip().rstrip("/") for url in urls):
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if "@" in url:
            raise Refusal("A URL cannot hold a user name or password. Give the server's address alone.")
        if not valid or not parts.path.endswith("/v1") or re.search(r"[\s?#]", url):
            raise Refusal(f"{url!r} is not a server's base URL. Write it like http://HOST:PORT/v1.")
        if url in checked:
            raise Refusal(f"{url} is listed twice. List each server once, and use --slots for its capacity.")
        checked.append(url)
    return checked
