"""A node's Celery tasks. Each is short and safe to repeat: the keeper does the slow part."""

import logging
import os
import socket
from typing import Any

from celery import shared_task

from serving.orders import Instruction, StartOrder

logger = logging.getLogger(__name__)

KEEPER_SOCKET_VARIABLE = "FLEETOPS_KEEPER_SOCKET"
# The control loop repeats an order until the node reports it done, so an old one is worthless.
ORDER_LIFETIME_S = 10


def queue_of(node: str) -> str:
    return f"node.{node}"


def order_start(node: str, order: StartOrder) -> None:
    start_replica.apply_async((order.model_dump(),), queue=queue_of(node), expires=ORDER_LIFETIME_S)


def order_stop(node: str, replica_id: str) -> None:
    stop_replica.apply_async((replica_id,), queue=queue_of(node), expires=ORDER_LIFETIME_S)


@shared_task
def start_replica(order: dict[str, Any]) -> None:
    tell_keeper(os.environ[KEEPER_SOCKET_VARIABLE], Instruction(start=StartOrder.model_validate(order)))


@shared_task
def stop_replica(replica_id: str) -> None:
    tell_keeper(os.environ[KEEPER_SOCKET_VARIABLE], Instruction(stop=replica_id))


def tell_keeper(path: str, instruction: Instruction) -> None:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(2)
            connection.connect(path)
            connection.sendall(instruction.model_dump_json().encode() + b"\n")
            # The keeper hangs up once it has taken the instruction.
            connection.recv(1)
    except OSError as error:
        logger.warning("The keeper does not answer (%s). The order will come again.", error)
