"""A real Prometheus, behind a password, and a made-up history of vLLM's pods."""

import json
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass

import httpx2

from tests.support.http import CLIENT
from tests.support.waiting import wait_for

USER, PASSWORD = "reader", "open-sesame"
PASSWORD_HASH = "$2b$04$fcQoBaKvRP1v8PTHaYwLoux.L9pjCAGra0il3S4XADjYw8QaNtYGS"
SCRAPE_S = 15
# What every pod does while it is ready.
RATE, RUNNING, LATE_SHARE = 2, 6, 0.1
MEANS = {
    "request_queue_time_seconds": 0.25,
    "request_inference_time_seconds": 3,
    "e2e_request_latency_seconds": 3.25,
    "request_prompt_tokens": 500,
    "request_generation_tokens": 100,
}


@dataclass(frozen=True)
class ProcessLifetime:
    """Of one process, in seconds from the history's start."""

    pod: str
    ready_s: int
    gone_s: int
    cold_start_s: int = 90
    restarts: int = 0
    namespace: str = "llm"
    model: str = "chat"
    # Which server of a high-availability pair scraped it.
    scraper: str = ""

    def lines(self, start, at_s):
        pod = f'namespace="{self.namespace}",pod="{self.pod}"'
        if self.scraper:
            pod += f',prometheus_replica="{self.scraper}"'
        target = f'{pod},job="vllm",instance="{self.pod}:8000"'
        began = start + self.ready_s - self.cold_start_s
        if self.ready_s - self.cold_start_s <= at_s < self.gone_s:
            yield f"up{{{target}}} {int(at_s >= self.ready_s)}"
            yield f"kube_pod_created{{{pod}}} {start if self.restarts else began}"
            yield f"kube_pod_container_status_restarts_total{{{pod}}} {self.restarts}"
        if not self.ready_s <= at_s < self.gone_s:
            return
        yield f"process_start_time_seconds{{{target}}} {began if self.restarts else began + 30}"
        labels, done = f'{target},engine="0",model_name="{self.model}"', RATE * (at_s - self.ready_s)
        yield f"vllm:num_requests_running{{{labels}}} {RUNNING}"
        yield f"vllm:num_requests_waiting{{{labels}}} 0"
        for reason in ("stop", "length"):
            yield f'vllm:request_success_total{{{labels},finished_reason="{reason}"}} {done / 2}'
        for name, mean in MEANS.items():
            yield f"vllm:{name}_count{{{labels}}} {done}"
            yield f"vllm:{name}_sum{{{labels}}} {done * mean}"
        for bound, share in (("0.5", 0.7), ("1.0", 1 - LATE_SHARE), ("+Inf", 1)):
            yield f'vllm:request_queue_time_seconds_bucket{{{labels},le="{bound}"}} {done * share}'


class PrometheusServer:
    def __init__(self, folder, config="{}"):
        self._folder, self._address = folder, "127.0.0.1:0"
        (folder / "config.yml").write_text(config)
        (folder / "web.yml").write_text(json.dumps({"basic_auth_users": {USER: PASSWORD_HASH}}))

    def remember(self, start, lives, scrapes_s):
        self.start_time = start
        history = (
            f"{line} {start + at}\n" for at in scrapes_s for life in lives for line in life.lines(start, at)
        )
        (self._folder / "history.txt").write_text("".join(history) + "# EOF\n")
        command = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "history.txt", "data"]
        subprocess.run(command, cwd=self._folder, check=True, capture_output=True)
        return self

    def query(self, expression):
        answer = CLIENT.get(f"{self.url}/api/v1/query", params={"query": expression}, auth=(USER, PASSWORD))
        return [(each["metric"], float(each["value"][1])) for each in answer.json()["data"]["result"]]

    def start(self):
        """After a stop, at the same address."""
        flags = ["--config.file=config.yml", "--web.config.file=web.yml", "--storage.tsdb.path=data"]
        with (log := self._folder / "log.txt").open("w") as output:
            self._process = subprocess.Popen(
                ["prometheus", *flags, f"--web.listen-address={self._address}"],
                cwd=self._folder,
                stderr=output,
            )
        self._address = wait_for(lambda: re.search(r'Listening on" .*address=(\S+)\s', log.read_text()), 120)[
            1
        ]
        self.url = f"http://{self._address}"
        wait_for(self._is_ready, 120)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _is_ready(self):
        with suppress(httpx2.TransportError):
            return CLIENT.get(f"{self.url}/-/ready", auth=(USER, PASSWORD)).is_success
