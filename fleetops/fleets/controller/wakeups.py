"""Wakes the controller, so that a change takes effect before its next periodic step."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from django.conf import settings
from django.db import transaction
from kombu.exceptions import OperationalError
from redis import RedisError

from serving.protocol import redis_keys, wakeups
from serving.protocol.redis_clients import connect

RECONNECT_S = 0.5


def wake_controller_on_commit() -> None:
    def wake() -> None:
        # The next periodic step picks the change up anyway.
        with suppress(RedisError):
            wakeups.wake_controller(connect(settings.REDIS_URL))

    transaction.on_commit(wake)


def listen(step: Callable[[], object]) -> NoReturn:
    while True:
        with suppress(RedisError, OperationalError, OSError), connect(settings.REDIS_URL).pubsub() as channel:
            channel.subscribe(redis_keys.CONTROLLER_WAKEUP)
            while True:
                if channel.get_message(ignore_subscribe_messages=True, timeout=60):
                    step()
        time.sleep(RECONNECT_S)
