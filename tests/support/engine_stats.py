"""Reads a server as the node agent does, and serves made-up pages to be read."""

import asyncio
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp

from serving.node.capacity.engine_stats import StatsReader
from serving.node.health.probes import Prober
from serving.node.state_file import SavedReplica
from serving.protocol.messages import ReplicaReport, StartCommand


class Reader:
    """A StatsReader whose clock is `now`."""

    def __init__(self, url, key="", command=(), model="m"):
        spec = StartCommand(replica_id="a", fleet_name="chat", command=list(command))
        self._replica = SavedReplica(spec=spec, report=ReplicaReport(url=url, model=model))
        self._key, self._runner, self.now = key, asyncio.Runner(), 0

    def __enter__(self):
        async def open_session():
            return aiohttp.ClientSession()

        self._session = self._runner.run(open_session())
        self._reader = StatsReader(Prober(self._session, self._replica, lambda: self._key), lambda: self.now)
        return self

    def __exit__(self, *_):
        self._runner.run(self._session.close())
        self._runner.close()

    def read(self, after_s=0, idle=False):
        self.now += after_s
        return self._runner.run(self._reader.read(idle))


class PageHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.asked.append(path)
        self.server.last_headers = self.headers
        page = self.server.pages.get(path, 404)
        status, body = (page, "") if isinstance(page, int) else (200, page)
        body = body if isinstance(body, str | bytes) else json.dumps(body)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Type", self.server.content_type)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body.encode() if isinstance(body, str) else body)

    def log_message(self, *_):
        pass


@contextmanager
def serving_pages():
    """Its `pages` give each path's text, JSON or status. `asked` lists the paths requested."""
    with ThreadingHTTPServer(("127.0.0.1", 0), PageHandler) as server:
        server.pages, server.asked, server.content_type = {}, [], "text/plain"
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
