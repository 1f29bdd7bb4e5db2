"""Servers that run in the test's own process, so that its memory limit applies to them."""

import asyncio
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiohttp import web


@contextmanager
def scripted_replica():
    """A server that answers every request with the chunks of bytes that its `answer()` returns."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.requests += 1
            with suppress(OSError):
                self.wfile.writelines(server.answer())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}/v1", 0
        server.answer = lambda: [b"HTTP/1.0 200 OK\r\n\r\n{}"]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def engine_serving(endpoints):
    """Serves the built-in engine's endpoints, and yields the URL. The API key is "key"."""
    from serving.engine.server import Server

    loop, listener = asyncio.new_event_loop(), socket.create_server(("127.0.0.1", 0))
    runner = web.AppRunner(Server("tiny", "key", 8, {}, endpoints).application())
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.SockSite(runner, listener).start())
    threads = [threading.Thread(target=each) for each in (loop.run_forever, endpoints.steps.run)]
    for thread in threads:
        thread.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    finally:
        endpoints.steps.close()
        loop.call_soon_threadsafe(loop.stop)
        for thread in threads:
            thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()
