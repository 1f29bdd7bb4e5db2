import socket
import threading
from contextlib import ExitStack

import openai
import pytest
import uvicorn

from serving.router import rotation
from serving.router.callers import Caller, Route, key_digest
from serving.router.ledger import Limits
from serving.router.middleware import RouterMiddleware
from tests.support.http import CLIENT, HELLO, send_only
from tests.support.waiting import wait_for

ROUTES = {"chat": Route("f1", "chat", 1, switched_off=False), "off": Route("f2", "off", 1, switched_off=True)}
CALLERS = {key_digest("good"): Caller(True, ROUTES), key_digest("scopeless"): Caller(False, {})}


async def look_up(digest):
    return CALLERS.get(digest)


async def wrapped_application(scope, receive, send):
    await send({"type": "http.response.start", "status": 418})
    await send({"type": "http.response.body"})


class Router:
    def __init__(self, redis_url, limits):
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.client = openai.OpenAI(base_url=self.url + "/v1", api_key="good", max_retries=0, timeout=60)
        app = RouterMiddleware(wrapped_application, redis_url, look_up, limits)
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        self._thread = threading.Thread(target=self._server.run, args=[[listener]])
        self._thread.start()
        wait_for(lambda: self._server.started)

    def post(self, key="good", **body):
        body = {"model": "chat", "messages": HELLO} | body
        return CLIENT.post(
            self.url + "/v1/chat/completions", json=body, headers={"Authorization": f"Bearer {key}"}
        )

    def send_only(self, **body):
        return send_only(
            self.url + "/v1/chat/completions", {"model": "chat", "messages": HELLO} | body, "good"
        )

    def stream(self, **body):
        return self.client.chat.completions.create(model="chat", messages=HELLO, stream=True, **body)

    def stop(self):
        self._server.should_exit = True
        self._thread.join()


@pytest.fixture
def start_router(redis_server):
    with ExitStack() as started:

        def start(**limits):
            router = Router(redis_server.url, Limits(**limits))
            started.callback(router.stop)
            return router

        yield start


@pytest.fixture
def router(start_router):
    return start_router()


@pytest.fixture
def rotate(redis):
    """Puts stand-ins in rotation, as r0, r1 and so on."""

    def publish(*replicas, slots=4):
        targets = [
            rotation.Target(f"r{n}", replica.url, "paced", slots) for n, replica in enumerate(replicas)
        ]
        rotation.publish(redis, "f1", targets)
        return replicas

    return publish
