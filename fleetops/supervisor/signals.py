"""How a supervisor handles signals, prints its messages, and tells systemd that it is ready."""

import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from serving.system import logs

logger = logging.getLogger("fleetops.supervisor")

# Removed from the environment, so that gunicorn does not notify systemd in the supervisor's place.
NOTIFY_SOCKET = os.environ.pop("NOTIFY_SOCKET", "")

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)
RAISE_AGAIN_S = 2


def defer_signals() -> None:
    """Blocks signals until `Interrupts.catch`, so that a killed supervisor's children are still stopped."""
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


def deliver_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


def say(text: str) -> None:
    if logs.setting_of(logs.FORMAT_VARIABLE) == "json":
        logger.info("%s", " ".join(text.split()))
        return
    # The terminal may be gone, and everything must still stop in order.
    with suppress(OSError):
        print(text, flush=True)


def announce(text: str) -> None:
    """Prints the text and notifies systemd, so that `systemctl restart` returns once the service works."""
    say(text)
    if NOTIFY_SOCKET:
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", "\0" + NOTIFY_SOCKET[1:] if NOTIFY_SOCKET[0] == "@" else NOTIFY_SOCKET)


class Interrupts:
    """Counts requests to stop. The first asks for a graceful stop, and a second Ctrl-C forces it."""

    def __init__(self) -> None:
        self.count = 0
        self._reload = self._raises = False

    def catch(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Under nohup, SIGHUP stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._count)
        signal.signal(signal.SIGUSR2, lambda *_: setattr(self, "_reload", True))
        deliver_signals()

    @contextmanager
    def raising(self) -> Iterator[None]:
        """Makes a signal raise KeyboardInterrupt, during long work that cannot check the count."""
        signal.signal(signal.SIGALRM, lambda *_: self._raise())
        self._raises = True
        try:
            if self.count:
                raise KeyboardInterrupt
            yield
        finally:
            self._raises = False
            signal.alarm(0)

    def forced(self) -> bool:
        return self.count > 1

    def take_reload(self) -> bool:
        asked, self._reload = self._reload, False
        return asked

    def _count(self, number: int, frame: FrameType | None) -> None:
        # Only Ctrl-C can force: a closing terminal or a service manager may send its signal twice.
        self.count = self.count + 1 if number == signal.SIGINT else max(1, self.count)
        self._raise()

    def _raise(self) -> None:
        if self._raises:
            # Repeated, because a download waits for its threads as it unwinds.
            signal.alarm(RAISE_AGAIN_S)
            raise KeyboardInterrupt
