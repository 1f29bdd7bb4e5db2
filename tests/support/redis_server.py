import subprocess
from contextlib import suppress

from redis import RedisError

from fleetops.supervisor.programs import private_redis
from serving.protocol.redis_clients import connect
from tests.support.waiting import wait_for


class RedisServer:
    def __init__(self, home):
        self._command = private_redis(home).command
        self.url = home.private_redis_url
        self.client = connect(self.url)

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_for(self._answers)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        with suppress(RedisError):
            return self.client.ping()

    def send(self, signal_number):
        self._process.send_signal(signal_number)
