"""The Celery task that carries a node command to a node's agent. It is quick, and safe to repeat."""

import logging
import os
import socket
from typing import Any

from celery import shared_task

from serving.protocol.messages import NodeCommand

logger = logging.getLogger(__name__)

AGENT_SOCKET_VARIABLE = "FLEETOPS_KEEPER_SOCKET"


def queue_of(node: str) -> str:
    return f"node.{node}"


def send(node: str, command: NodeCommand) -> None:
    # The agent drops a late command. Celery's own expiry would depend on each host's clock.
    forward.apply_async((command.model_dump(mode="json", exclude_defaults=True),), queue=queue_of(node))


@shared_task(name="serving.node.tasks.instruct")
def forward(command: dict[str, Any]) -> None:
    send_to_agent(os.environ[AGENT_SOCKET_VARIABLE], NodeCommand.model_validate(command))


def send_to_agent(path: str, command: NodeCommand) -> None:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(2)
            connection.connect(path)
            connection.sendall(command.model_dump_json().encode() + b"\n")
            # The agent closes the connection once it has handled the command.
            connection.recv(1)
    except OSError as error:
        logger.warning("The node agent does not answer (%s). The command will be sent again.", error)
