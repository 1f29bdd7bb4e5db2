"""Runs a fleet's command behind a proxy that admits only callers with the replica's key.

This process execs the command, which listens on loopback. Its child is the proxy, on the node's address.
"""

import asyncio
import hmac
import json
import os
import re
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import uvloop

LOOPBACK = "127.0.0.1"
# With these, vLLM and llama-server also refuse other users of this host.
KEY_VARIABLES = ("VLLM_API_KEY", "LLAMA_API_KEY")
POLL_S = 0.05
HEADER_TIMEOUT_S = 10
BEARER = re.compile(rb"\r\nauthorization: *bearer +(\S+)", re.IGNORECASE)
UNAUTHORIZED = b"HTTP/1.1 401 Unauthorized\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"


def main() -> None:
    # A LaunchConfig. Importing that class would cost more than all the other imports together.
    launch = json.load(sys.stdin)
    key, server_pid = launch["order"]["key"], os.getpid()
    with socket.socket() as port_finder:
        port_finder.bind((LOOPBACK, 0))
        port = port_finder.getsockname()[1]
    with socket.socket(fileno=launch["socket_fd"]) as listener:
        if os.fork() == 0:
            # The proxy exits after the server does, so that the server's last responses get through.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            # asyncio's own loop allocates 256 KiB for each read, which fragments the heap over time.
            uvloop.run(_run_proxy(listener, port, key.encode(), server_pid))
            return
    command = [word.replace("{port}", str(port)).replace("{key}", key) for word in launch["order"]["command"]]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    environment = os.environ | dict.fromkeys(KEY_VARIABLES, key)
    # A server in a virtual environment runs the tools beside it, such as ninja.
    if (program := Path(command[0])).is_absolute():
        environment["PATH"] = os.pathsep.join([str(program.parent), *os.get_exec_path()])
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]}: {error.strerror}. Install it on the node, or give its full path.")


async def _run_proxy(listener: socket.socket, port: int, key: bytes, server_pid: int) -> None:
    async def handle(caller: asyncio.StreamReader, to_caller: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, asyncio.LimitOverrunError):
            head = await asyncio.wait_for(caller.readuntil(b"\r\n\r\n"), HEADER_TIMEOUT_S)
            # A connection belongs to one router, so only its first request is checked.
            if (given := BEARER.search(head)) and hmac.compare_digest(given[1], key):
                server, to_server = await asyncio.open_connection(LOOPBACK, port)
                to_server.write(head)
                await asyncio.gather(_pipe(caller, to_server), _pipe(server, to_caller))
            else:
                to_caller.write(UNAUTHORIZED)
        to_caller.close()

    proxy = None
    while os.getppid() == server_pid:
        if proxy is None and _is_listening(port):
            proxy = await asyncio.start_server(handle, sock=listener, backlog=4096)
        await asyncio.sleep(POLL_S)


def _is_listening(port: int) -> bool:
    with socket.socket() as connection:
        connection.settimeout(1)
        return connection.connect_ex((LOOPBACK, port)) == 0


async def _pipe(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await source.read(2**16):
            sink.write(data)
            await sink.drain()
    sink.close()


if __name__ == "__main__":
    main()
