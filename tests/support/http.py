"""Plain HTTP requests for tests."""

import http.client
import json
from urllib.parse import urlsplit

import httpx2

CLIENT = httpx2.Client(trust_env=False, timeout=60, limits=httpx2.Limits(max_keepalive_connections=0))
HELLO = [{"role": "user", "content": "Hello"}]


def send_only(url, body, key="", headers=()):
    """A request whose answer is not awaited. Closing the connection hangs up."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=60)
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json", **dict(headers)}
    connection.request("POST", parts.path, json.dumps(body, separators=(",", ":")), headers)
    return connection


def text_of(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)
