"""How a command that runs until it is stopped hears from its terminal or service manager, and answers."""

import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from serving.system import logs

logger = logging.getLogger("fleetops.supervisor")

# Taken from the environment, so that gunicorn does not answer in the supervisor's place.
SYSTEMD = os.environ.pop("NOTIFY_SOCKET", "")

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)
ABORT_AGAIN_S = 2


def defer_signals() -> None:
    """Until `Interrupts.catch`. Ending sooner would leave running what a killed supervisor left."""
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


def deliver_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


def say(text: str) -> None:
    if logs.chosen(logs.FORMAT_VARIABLE) == "json":
        logger.info("%s", " ".join(text.split()))
        return
    # The terminal may be gone, and everything must still stop in order.
    with suppress(OSError):
        print(text, flush=True)


def announce(text: str) -> None:
    """Also tells systemd, so that `systemctl restart` returns only once the service works."""
    say(text)
    if SYSTEMD:
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", "\0" + SYSTEMD[1:] if SYSTEMD[0] == "@" else SYSTEMD)


class Interrupts:
    def __init__(self) -> None:
        self.count = 0
        self._reload = self._aborts = False

    def catch(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # nohup asks for a hang-up to be ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._count)
        signal.signal(signal.SIGUSR2, lambda *_: setattr(self, "_reload", True))
        deliver_signals()

    @contextmanager
    def aborting(self) -> Iterator[None]:
        """For long work that cannot watch the count: a signal raises KeyboardInterrupt in it."""
        signal.signal(signal.SIGALRM, lambda *_: self._abort())
        self._aborts = True
        try:
            if self.count:
                raise KeyboardInterrupt
            yield
        finally:
            self._aborts = False
            signal.alarm(0)

    def hurried(self) -> bool:
        return self.count > 1

    def take_reload(self) -> bool:
        asked, self._reload = self._reload, False
        return asked

    def _count(self, number: int, frame: FrameType | None) -> None:
        # Only Ctrl-C hurries: a closing terminal or a service manager may send its signal twice.
        self.count = self.count + 1 if number == signal.SIGINT else max(1, self.count)
        self._abort()

    def _abort(self) -> None:
        if self._aborts:
            # Repeated, because a download waits for its threads as it unwinds.
            signal.alarm(ABORT_AGAIN_S)
            raise KeyboardInterrupt
