"""A real router on a real socket, in a thread, or by itself in a process that a test can kill."""

import socket
import sys
import threading

import msgspec
import uvicorn

from serving.router.auth import Caller, KeyLimits, Route, key_digest
from serving.router.metrics import outbox
from serving.router.metrics.meter import MeterReading, RequestCounts
from serving.router.middleware import RouterMiddleware
from tests.support.http import CLIENT, HELLO, send_only
from tests.support.openai_client import openai_client
from tests.support.waiting import wait_for

FLEET = "f1"
ROUTES = {
    "chat": Route(FLEET, "chat", 1, switched_off=False),
    "off": Route("f2", "off", 1, switched_off=True),
}
LIMITS = {
    "good": None,
    "other": None,
    "two-at-a-time": KeyLimits(concurrent=2),
    "five-a-minute": KeyLimits(requests=5),
    "hundred-tokens": KeyLimits(tokens=100),
}
CALLERS = {key_digest(key): Caller(key, True, ROUTES, limits) for key, limits in LIMITS.items()}
# Ann has two keys.
CALLERS |= {
    key_digest(key): Caller(key, True, ROUTES, cache_scope=key[:3]) for key in ("ann", "ann-too", "bob")
}
CALLERS[key_digest("scopeless")] = Caller("scopeless", False, {})


def totals_in(redis):
    """The fleet's counts so far, and its arrivals."""
    totals, arrivals = RequestCounts(), 0
    for fleet in filter(None, (reading.fleets.get(FLEET) for reading in readings_in(redis))):
        arrivals += sum(fleet.arrivals.values())
        for counts in fleet.replicas.values():
            totals.add(counts)
    return totals, arrivals


def readings_in(redis):
    return [msgspec.json.decode(each, type=MeterReading) for each in outbox.waiting(redis)]


async def directory():
    return CALLERS


async def wrapped_application(scope, receive, send):
    await send({"type": "http.response.start", "status": 418})
    await send({"type": "http.response.body"})


class Router:
    def __init__(self, redis_url, directory=directory, budget=None, origins=()):
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.client = openai_client(self.url + "/v1", "good", timeout=60)
        app = RouterMiddleware(wrapped_application, redis_url, directory, budget, origins)
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        self._thread = threading.Thread(target=self._server.run, args=[[listener]])
        self._thread.start()
        wait_for(lambda: self._server.started)

    def post(self, key="good", path="/chat/completions", **body):
        body = {"model": "chat", "messages": HELLO} | body
        return CLIENT.post(f"{self.url}/v1{path}", json=body, headers={"Authorization": f"Bearer {key}"})

    def served_by(self, **body):
        response = self.post(**body)
        assert response.status_code == 200, response.text
        return response.headers["X-Fleetops-Replica"]

    def send_only(self, key="good", headers=(), **body):
        body = {"model": "chat", "messages": HELLO} | body
        return send_only(self.url + "/v1/chat/completions", body, key, headers)

    def stream(self, **body):
        return self.client.chat.completions.create(model="chat", messages=HELLO, stream=True, **body)

    def ask_to_stop(self):
        self._server.should_exit = True

    def stop(self):
        self.ask_to_stop()
        self._thread.join()


if __name__ == "__main__":
    print(Router(sys.argv[1]).url, flush=True)
    threading.Event().wait()
