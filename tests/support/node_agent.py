"""A real node agent, in a thread, whose engine is the paced replica."""

import asyncio
import threading
from contextlib import suppress

from fleetops.supervisor.programs import agent_settings
from serving.node import state_file
from serving.node.agent import run_agent
from serving.node.settings import HealthCheckTimes
from serving.node.tasks import send_to_agent
from serving.protocol import node_reports
from serving.protocol.messages import NodeCommand
from serving.protocol.redis_clients import connect
from tests.support.stand_in import COMMAND
from tests.support.waiting import wait_for


class RunningAgent:
    def __init__(self, home, redis_url, name="local", **settings):
        self.settings = agent_settings(home, name, **{"allow_commands": True} | settings)
        self.socket = str(self.settings.socket)
        self._redis_url, self._redis = redis_url, connect(redis_url)
        self._thread = None

    def start(self, command=COMMAND, **times):
        times = HealthCheckTimes(**{"probe_interval_s": 0.05, "back_off_s": 0.05, "stop_s": 1} | times)
        settings = self.settings.model_copy(update={"engine_command": command, "times": times})

        async def run():
            self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
            with suppress(asyncio.CancelledError):
                await run_agent(settings, self._redis_url)

        self._thread = threading.Thread(target=asyncio.run, args=[run()])
        self._thread.start()
        wait_for(self.report)
        return self

    def tell(self, start=None, stop=None, **more):
        lists = {"start": [start] if start else [], "stop": [stop] if stop else []}
        send_to_agent(self.socket, NodeCommand(**lists, **more))

    def report(self):
        return node_reports.read(self._redis, self.settings.node)

    def reports(self):
        report = self.report()
        return report.replicas if report else {}

    def next_reports(self):
        """The replicas in a report that was made after all earlier commands had arrived."""
        node_reports.forget(self._redis, self.settings.node)
        return wait_for(self.report).replicas

    def reaches(self, state, replica_id="a", reason=""):
        def report():
            found = self.reports().get(replica_id)
            return found if found and found.state == state and reason in found.reason else None

        return wait_for(report)

    def stop(self):
        # Repeated, because on Python 3.11 a Redis call can swallow a cancellation.
        while self._thread and self._thread.is_alive():
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._task.cancel)
            self._thread.join(1)
        node_reports.forget(self._redis, self.settings.node)

    def close(self):
        self.stop()
        state_file.stop_all(self.settings.state_file, self.settings.log_folder, grace_s=0)
