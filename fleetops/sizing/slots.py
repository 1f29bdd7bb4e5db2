"""How a replica slows as it fills, and how many slots are therefore worth having."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from statistics import fmean

Curve = tuple[tuple[float, float], ...]

# Twice the slots must give this much more throughput. At less, requests take over 1.6 times as long for it.
WORTHWHILE_GAIN = 1.25


def rising_curve(measured: Iterable[tuple[float, float]]) -> Curve:
    """Of (requests on the replica, slowdown). Company never speeds a request up, so a dip is noise."""
    by_company = defaultdict(list)
    for company, slowdown in measured:
        if round(company, 1) > 1:
            by_company[round(company, 1)].append(slowdown)
    known = sorted(by_company)
    factors = accumulate((round(fmean(by_company[each]), 3) for each in known), max, initial=1.0)
    return tuple(zip([1, *known], factors, strict=True))


def worthwhile_slots(curve: Iterable[tuple[float, float]]) -> int:
    slots = throughput = 1.0
    for company, slowdown in curve:
        if company / slowdown >= throughput * WORTHWHILE_GAIN ** math.log2(company / slots):
            slots, throughput = company, company / slowdown
    return round(slots)
