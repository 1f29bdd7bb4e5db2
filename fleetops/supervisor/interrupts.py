"""Ctrl-C and its kin, for a command that runs until it is stopped."""

import signal
from contextlib import suppress
from types import FrameType


def say(text: str) -> None:
    # The terminal may be gone, and everything must still stop in order.
    with suppress(OSError):
        print(text, flush=True)


class Interrupts:
    def __init__(self) -> None:
        self.count = 0

    def catch(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # nohup asks for a hang-up to be ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._count)

    def hurried(self) -> bool:
        return self.count > 1

    def _count(self, number: int, frame: FrameType | None) -> None:
        # Only Ctrl-C hurries: a closing terminal or a service manager may send its signal twice.
        self.count = self.count + 1 if number == signal.SIGINT else max(1, self.count)
