"""LiteLLM's proxy, with a master key and no database."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.processes import Server
from benchmarks.router.contestants.entry import PEER_KEY, Router, Setup
from benchmarks.router.loopback import HOST, free_port, url_of
from benchmarks.router.programs import path_of
from benchmarks.router.upstreams.wire import MODEL

VARIABLES = {
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOG": "ERROR",
    # It would otherwise fetch these tables from the internet.
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
}
NO_ACCESS_LOG = {
    "version": 1,
    "disable_existing_loggers": False,
    "loggers": {"uvicorn.access": {"handlers": [], "propagate": False}},
}


def settings(setup: Setup) -> dict[str, object]:
    upstreams = [
        {"model": f"openai/{MODEL}", "api_base": f"{url_of(port)}/v1", "api_key": "none"}
        for port in setup.upstream_ports
    ]
    # With one upstream there is nothing to choose, and the default strategy costs least.
    strategy = "least-busy" if len(upstreams) > 1 else "simple-shuffle"
    return {
        "model_list": [{"model_name": MODEL, "litellm_params": upstream} for upstream in upstreams],
        "router_settings": {"routing_strategy": strategy},
        "general_settings": {"master_key": PEER_KEY, "disable_spend_logs": True},
        "litellm_settings": {"telemetry": False},
    }


@contextmanager
def running(setup: Setup) -> Iterator[Router]:
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="router-benchmark-") as folder:
        configuration, logging = Path(folder, "litellm.yaml"), Path(folder, "logging.json")
        # JSON is YAML too.
        configuration.write_text(json.dumps(settings(setup)))
        logging.write_text(json.dumps(NO_ACCESS_LOG))
        command = [
            path_of("litellm"),
            *("--host", HOST, "--port", str(port), "--num_workers", str(setup.workers)),
            *("--config", str(configuration), "--log_config", str(logging), "--keepalive_timeout", "75"),
        ]
        with Server(command, VARIABLES, setup.core) as server:
            router = Router(server, port)
            router.wait_until_it_answers()
            yield router
