"""Runs a fleet's command, behind a gate that lets in only callers with the replica's key.

This process becomes the command, which listens on loopback. Its child is the gate, on the node's address.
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

import uvloop

LOOPBACK = "127.0.0.1"
# With these, vLLM and llama-server also turn away other users of this host.
KEY_VARIABLES = ("VLLM_API_KEY", "LLAMA_API_KEY")
POLL_S = 0.05
HEAD_S = 10
BEARER = re.compile(rb"\r\nauthorization: *bearer +(\S+)", re.IGNORECASE)
REFUSAL = b"HTTP/1.1 401 Unauthorized\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"


def main() -> None:
    # A Launch. Reading it as one would import more than all the rest of this.
    launch = json.load(sys.stdin)
    key, server_pid = launch["order"]["key"], os.getpid()
    with socket.socket() as finder:
        finder.bind((LOOPBACK, 0))
        port = finder.getsockname()[1]
    with socket.socket(fileno=launch["socket_fd"]) as listener:
        if os.fork() == 0:
            # It ends with the server, and not before the server's last answers.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            # asyncio's own loop allocates 256 KiB for each read, which leaves ever more holes in the heap.
            uvloop.run(_keep_gate(listener, port, key.encode(), server_pid))
            return
    command = [word.replace("{port}", str(port)).replace("{key}", key) for word in launch["order"]["command"]]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | dict.fromkeys(KEY_VARIABLES, key))
    except OSError as error:
        sys.exit(
            f"Cannot run {command[0]}: {error.strerror}. Install it on the node, or give its whole path."
        )


async def _keep_gate(listener: socket.socket, port: int, key: bytes, server_pid: int) -> None:
    async def admit(caller: asyncio.StreamReader, to_caller: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, asyncio.LimitOverrunError):
            head = await asyncio.wait_for(caller.readuntil(b"\r\n\r\n"), HEAD_S)
            # A connection is one router's, so its first request vouches for the rest.
            if (given := BEARER.search(head)) and hmac.compare_digest(given[1], key):
                server, to_server = await asyncio.open_connection(LOOPBACK, port)
                to_server.write(head)
                await asyncio.gather(_pass_on(caller, to_server), _pass_on(server, to_caller))
            else:
                to_caller.write(REFUSAL)
        to_caller.close()

    gate = None
    while os.getppid() == server_pid:
        if gate is None and _listens(port):
            gate = await asyncio.start_server(admit, sock=listener, backlog=4096)
        await asyncio.sleep(POLL_S)


def _listens(port: int) -> bool:
    with socket.socket() as connection:
        connection.settimeout(1)
        return connection.connect_ex((LOOPBACK, port)) == 0


async def _pass_on(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await source.read(2**16):
            sink.write(data)
            await sink.drain()
    sink.close()


if __name__ == "__main__":
    main()
