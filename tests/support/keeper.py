"""A real keeper, in a thread, whose engine is the paced replica."""

import asyncio
import threading
from contextlib import suppress
from dataclasses import replace

from serving.connections import connect
from serving.node import reports, roster
from serving.node.keeper import KeeperSettings, keep
from serving.node.watch import Patience
from tests.support.stand_in import COMMAND
from tests.support.waiting import wait_for

NODE = "local"


class RunningKeeper:
    def __init__(self, home, redis_url):
        self.socket = str(home.sockets / "keeper.sock")
        self._settings = KeeperSettings(
            NODE, redis_url, home.sockets / "keeper.sock", home.run / "roster.json", home.replica_logs
        )
        self._redis = connect(redis_url)
        self._thread = None

    def start(self, command=COMMAND, **patience):
        patience = Patience(**{"probe_interval_s": 0.05, "back_off_s": 0.05, "stop_s": 1} | patience)
        settings = replace(self._settings, engine_command=command, patience=patience)

        async def run():
            self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
            with suppress(asyncio.CancelledError):
                await keep(settings)

        self._thread = threading.Thread(target=asyncio.run, args=[run()])
        self._thread.start()
        wait_for(lambda: self.reports() is not None)
        return self

    def reports(self):
        return reports.read(self._redis, NODE)

    def stop(self):
        # Repeated, because on Python 3.11 a Redis call can swallow a cancellation.
        while self._thread and self._thread.is_alive():
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._task.cancel)
            self._thread.join(1)
        self._redis.delete(reports.NODE + NODE)

    def close(self):
        self.stop()
        roster.stop_all(self._settings.roster, grace_s=0)
