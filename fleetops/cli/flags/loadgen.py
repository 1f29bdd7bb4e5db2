"""Flag types and number formatting that `profile` and `replay` share."""

import math
from argparse import ArgumentTypeError
from collections.abc import Callable

from fleetops.sizing.loadgen.prompts import MAX_TOKENS


def count_up_to(high: int, low: int = 1) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not low <= int(text) <= high:
            raise ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high:,}")
        return int(text)

    return count


tokens = count_up_to(MAX_TOKENS)


def factor(text: str) -> float:
    if not 1e-6 <= float(text) <= 1e6:
        raise ArgumentTypeError(f"{text!r} is not a number from 0.000001 to 1000000")
    return float(text)


def rounded(value: float) -> str:
    """Formats a number to three significant figures, with no exponent."""
    # Round before the logarithm, so that 9.999 becomes 10.0.
    decimals = 2 - math.floor(math.log10(float(f"{value:.3g}"))) if value > 0 else 0
    return f"{value:,.{max(0, min(4, decimals))}f}"
