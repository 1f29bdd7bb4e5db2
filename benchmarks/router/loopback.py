"""Finds free ports on 127.0.0.1, and sends simple requests to them."""

import json
import socket
from collections.abc import Mapping
from http.client import HTTPConnection, HTTPException

HOST = "127.0.0.1"
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def url_of(port: int) -> str:
    return f"http://{HOST}:{port}"


def accepts(port: int, path: str, body: Mapping[str, object], key: str = "") -> bool:
    connection = HTTPConnection(HOST, port, timeout=30)
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    try:
        connection.request("POST", path, json.dumps(body).encode(), headers)
        response = connection.getresponse()
        response.read()
        return response.status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
