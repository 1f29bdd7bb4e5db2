"""What a target is, and the ways in which its inputs are changed and cut."""

import random
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

MAX_BYTES = 2**16
TOKEN = re.compile(rb'"[^"\n]*"|[\w.]+|.', re.DOTALL)
ODD_VALUES = [
    *rb'null true 0 -1 0.5 1e-300 1e18 1e308 1e999 NaN -Infinity "" "0" "\ud83d" [] {} [{}] [null]'.split(),
    *(b"", b" ", b"\n", b"\r", b"\0", b"\xff", "²".encode(), "٣".encode(), "İ".encode(), b"9" * 5000),
    *(b"[" * depth + b"1" + b"]" * depth for depth in (199, 600, 2000)),
    *(b'{"a":' * depth + b"1" + b"}" * depth for depth in (199, 600, 2000)),
]


@dataclass(frozen=True)
class Target:
    # Raises only where the parser is at fault.
    check: Callable[[bytes], None]
    seeds: Sequence[bytes]

    def mutated(self, data: bytes, chance: random.Random) -> bytes:
        """By whole tokens, which keeps far more inputs well formed than changing bytes does."""
        tokens: list[bytes] = TOKEN.findall(data) or [b""]
        at, draw = chance.randrange(len(tokens)), chance.random()
        if draw < 0.5:
            tokens[at] = chance.choice(ODD_VALUES)
        elif draw < 0.95:
            others = TOKEN.findall(chance.choice(self.seeds))
            start, length = chance.randrange(len(others)), chance.choice([1, 1, 2, 4, 8])
            tokens[at : at + chance.choice([0, length])] = others[start : start + length]
        else:
            # Repetition shows up work that grows faster than the input.
            run = b"".join(tokens[at : at + chance.randint(1, 8)])
            tokens.insert(at, run * chance.choice([2, 40, 5000]))
        return b"".join(tokens)[:MAX_BYTES]


def in_parts(data: bytes) -> list[bytes]:
    """As a network might cut it, and the same each time."""
    chance = random.Random(zlib.crc32(data))
    cuts = sorted(chance.sample(range(len(data)), min(len(data), chance.choice([1, 4, 60]))))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True) if data[start:end]]
