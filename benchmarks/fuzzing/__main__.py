import os
import random
import sys
import tempfile
import time
import traceback
import warnings
from argparse import ArgumentParser
from importlib import import_module
from pathlib import Path

import django

from benchmarks.fuzzing.caps import TooSlow, memory_capped, time_capped
from benchmarks.fuzzing.target import MAX_BYTES, Target

MEMORY_BYTES, PROCESSOR_S = 2**30, 3


class Campaign:
    """It goes on after a finding, and keeps one input for each line that fails."""

    def __init__(self, target: Target, folder: Path, seconds: float) -> None:
        self._target, self._folder, self._ends_at = target, folder, time.monotonic() + seconds
        self._executions = 0
        self._places: set[str] = set()

    def execute(self, data: bytes) -> None:
        if time.monotonic() > self._ends_at:
            print(f"{self._executions:,} executions, {len(self._places)} findings", flush=True)
            # libFuzzer never returns.
            os._exit(bool(self._places))
        self._executions += 1
        try:
            with time_capped(PROCESSOR_S):
                self._target.check(data)
        except (Exception, TooSlow) as fault:
            self._note(fault, data)

    def _note(self, fault: BaseException, data: bytes) -> None:
        frames = reversed(traceback.extract_tb(fault.__traceback__))
        own = next(each for each in frames if "/lib/python" not in each.filename and each.name != "give_up")
        if (place := f"{Path(own.filename).name}-{own.lineno}") not in self._places:
            self._places.add(place)
            (self._folder / place).write_bytes(data)
            print(f"{self._folder / place}: {fault!r:.200}", flush=True)


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.fuzzing")
    parser.add_argument("target", help="a wrong name lists them")
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    try:
        atheris = import_module("atheris")
    except ImportError:
        sys.exit("Fuzzing needs atheris: pip install atheris")
    os.environ["DJANGO_SETTINGS_MODULE"] = "fleetops.settings"
    with atheris.instrument_imports(include=["fleetops", "serving"]):
        django.setup()
        from benchmarks.fuzzing.targets import TARGETS
    if not (target := TARGETS.get(options.target)):
        parser.error(f"the targets are {', '.join(TARGETS)}")
    # numpy only warns of an overflow.
    warnings.simplefilter("error", RuntimeWarning)
    folder = Path(tempfile.mkdtemp(prefix=f"fuzzing-{options.target}-"))
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(target.seeds):
        (corpus / str(number)).write_bytes(seed)

    def mutate(data: bytes, most_bytes: int, seed: int) -> bytes:
        if seed % 2:
            return bytes(atheris.Mutate(data, min(most_bytes, len(data) + 100)))
        return target.mutated(data, random.Random(seed))[:most_bytes]

    campaign = Campaign(target, folder, options.seconds)
    flags = [
        sys.argv[0],
        str(corpus),
        f"-max_len={MAX_BYTES}",
        "-verbosity=0",
        "-entropic_scale_per_exec_time=1",
    ]
    atheris.Setup(flags, campaign.execute, custom_mutator=mutate)
    with memory_capped(MEMORY_BYTES):
        atheris.Fuzz()


if __name__ == "__main__":
    main()
