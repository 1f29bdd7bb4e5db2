"""A wall clock that can be stepped for chosen processes. The machine's clock is never changed."""

import struct
import subprocess
from pathlib import Path


class Clock:
    def __init__(self, file: Path) -> None:
        self._file, library = file, file.with_suffix(".so")
        file.write_bytes(bytes(8))
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True
        )
        self.variables = {"LD_PRELOAD": str(library), "DRILL_CLOCK": str(file)}

    def step_to(self, offset_s: int) -> None:
        # In place, since the processes have it mapped.
        with self._file.open("r+b") as file:
            file.write(struct.pack("q", offset_s))
