"""Fetches a launched engine's own /metrics, which only holders of the replica's key can reach."""

import os
import re
import time

import httpx2
from django.db.models import QuerySet

from fleetops.access.permissions import FleetScope
from fleetops.fleets.models import Fleet, Replica
from serving.protocol.messages import ReplicaState
from serving.system.logs import SECRET

# Within Prometheus's default scrape timeout of 10 s, even if the last read starts just before the deadline.
TIMEOUT_S = 4
CONNECT_TIMEOUT_S = 1
MAX_BYTES = 8 * 2**20
# A redaction stays within one of these, so that it cannot break the page's quoting.
UNQUOTED_TEXT = re.compile(r'[^"\\\n]+')


class ScrapeFailed(Exception):
    def __init__(self, reason: str, status: int = 502) -> None:
        super().__init__(reason)
        self.status = status


def scrapable(granted: FleetScope) -> QuerySet[Replica]:
    """Leaves out external servers, whose pages can describe more than the fleet."""
    replicas = (
        Replica.objects.live().launched().brief().filter(fleet__in=Fleet.objects.live().within(granted))
    )
    return replicas.exclude(url="").exclude(state=ReplicaState.STARTING)


def scrape(replica: Replica) -> bytes:
    url = replica.url.removesuffix("/v1") + "/metrics"
    headers = {
        "Authorization": f"Bearer {replica.key}",
        "Accept": "text/plain",
        "Accept-Encoding": "identity",
    }
    timeout = httpx2.Timeout(TIMEOUT_S, connect=CONNECT_TIMEOUT_S)
    deadline, page = time.monotonic() + TIMEOUT_S, bytearray()
    try:
        # A launched replica has no TLS, and loading the certificates would take longer than the request.
        with httpx2.stream(
            "GET", url, headers=headers, timeout=timeout, trust_env=False, verify=False
        ) as reply:
            _check(reply)
            for chunk in reply.iter_raw():
                page += chunk
                if len(page) > MAX_BYTES:
                    raise ScrapeFailed(f"The engine's /metrics is over {MAX_BYTES // 2**20} MiB.")
                if time.monotonic() > deadline:
                    raise httpx2.ReadTimeout("")
    except httpx2.TimeoutException:
        raise ScrapeFailed("The engine did not send its /metrics in time.", 504) from None
    except httpx2.HTTPError as error:
        # The error's text can contain what the engine sent.
        raise ScrapeFailed(f"The engine cannot be read ({type(error).__name__}).") from None
    return _redacted(page.decode(errors="replace"), replica.key).encode()


def _redacted(page: str, key: str) -> str:
    """Hides what logs hide, since an engine may put its command line in a label."""
    for secret in filter(None, (key, os.environ.get("HF_TOKEN"))):
        page = page.replace(secret, "[redacted]")
    return UNQUOTED_TEXT.sub(lambda text: SECRET.sub("[redacted]", text[0]), page)


def _check(reply: httpx2.Response) -> None:
    if reply.status_code in (404, 501):
        raise ScrapeFailed(
            "The engine has no /metrics. Start llama-server with --metrics, or SGLang with --enable-metrics."
        )
    if reply.status_code != 200:
        raise ScrapeFailed(f"The engine answers /metrics with status {reply.status_code}.")
    is_encoded = reply.headers.get("Content-Encoding", "identity") != "identity"
    if is_encoded or not reply.headers.get("Content-Type", "").startswith("text/plain"):
        raise ScrapeFailed("The engine's /metrics is not in Prometheus's text format.")
