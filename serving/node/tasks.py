"""A node's Celery task. It is short and safe to repeat: the keeper does the slow part."""

import logging
import os
import socket
from typing import Any

from celery import shared_task

from serving.protocol.messages import NodeCommand

logger = logging.getLogger(__name__)

KEEPER_SOCKET_VARIABLE = "FLEETOPS_KEEPER_SOCKET"


def queue_of(node: str) -> str:
    return f"node.{node}"


def send(node: str, instruction: NodeCommand) -> None:
    # The keeper drops a late one. Celery's own expiry would go by each host's clock.
    instruct.apply_async((instruction.model_dump(mode="json", exclude_defaults=True),), queue=queue_of(node))


@shared_task
def instruct(instruction: dict[str, Any]) -> None:
    send_to_agent(os.environ[KEEPER_SOCKET_VARIABLE], NodeCommand.model_validate(instruction))


def send_to_agent(path: str, instruction: NodeCommand) -> None:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(2)
            connection.connect(path)
            connection.sendall(instruction.model_dump_json().encode() + b"\n")
            # The keeper hangs up once it has taken the instruction.
            connection.recv(1)
    except OSError as error:
        logger.warning("The keeper does not answer (%s). The order will come again.", error)
