"""What came of a replay."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fleetops.sizing.loadgen.client import Fate
from fleetops.sizing.loadgen.open_loop import Replay

REASONS_SHOWN = 5


@dataclass(frozen=True)
class Spread:
    mean: float
    median: float
    p99: float
    most: float


@dataclass(frozen=True)
class Summary:
    sent: int
    answered: int
    refused: int
    failed: int
    unfinished: int
    unsent: int
    shortened: int
    stopped: bool
    elapsed_s: float
    queue_target_s: float
    # From 0 to 1, of those that ended: answered, after no longer a queue time than the target.
    within_target: float | None
    # These three are of the answered requests.
    queue_s: Spread | None
    first_token_s: Spread | None
    latency_s: Spread | None
    lateness_s: Spread | None
    # The commonest, with how many requests each ended.
    reasons: dict[str, int]


def summarize(run: Replay, queue_target_s: float) -> Summary:
    fates = Counter(each.fate for each in run.results)
    sent = [each for each in run.results if each.fate != Fate.UNSENT]
    answered = [each for each in sent if each.fate == Fate.ANSWERED]
    unanswered = [each for each in sent if each.fate in (Fate.REFUSED, Fate.FAILED)]
    queue_s, ended = _spread(each.queue_s for each in answered), len(answered) + len(unanswered)
    within = sum(each.queue_s <= queue_target_s for each in answered)
    return Summary(
        sent=len(sent),
        answered=len(answered),
        refused=fates[Fate.REFUSED],
        failed=fates[Fate.FAILED],
        unfinished=fates[Fate.UNFINISHED],
        unsent=fates[Fate.UNSENT],
        shortened=sum(each.shortened for each in sent),
        stopped=run.stopped,
        elapsed_s=run.elapsed_s,
        queue_target_s=queue_target_s,
        # Only a router reports queue times.
        within_target=within / ended if ended and (queue_s or not answered) else None,
        queue_s=queue_s,
        first_token_s=_spread(each.first_token_s for each in answered),
        latency_s=_spread(each.latency_s for each in answered),
        lateness_s=_spread(each.lateness_s for each in sent),
        reasons=dict(Counter(each.reason for each in unanswered).most_common(REASONS_SHOWN)),
    )


def _spread(times_s: Iterable[float]) -> Spread | None:
    known = np.fromiter(times_s, float)
    known = known[~np.isnan(known)]
    return Spread(float(known.mean()), *np.quantile(known, [0.5, 0.99, 1]).tolist()) if len(known) else None
