"""A replica's pace, from the times that real requests took."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from fleetops.sizing.performance.replica_model import ReplicaModel
from fleetops.sizing.traffic.trace import Floats, Gauge, Trace, filled, moving_mean

MOST_FITTED = 50_000
NEIGHBOURS = 15
# In standard errors: how surely the company must follow the load for the load to reveal the slowdown.
CONVINCING = 4
# For each further request on a replica. At 1, batching gains nothing.
ASSUMED_SLOPE, STEEPEST = 0.035, 1
ROUNDS = 4


@dataclass(frozen=True)
class Timings:
    """Of single requests, or the means of steps. Tokens and company are NaN where unknown."""

    service_s: Floats
    prompt_tokens: Floats
    output_tokens: Floats
    company: Floats
    # Something that sways a request's company, and that its own length does not sway.
    load: Floats
    weights: Floats

    def __len__(self) -> int:
        return len(self.service_s)


def timings_in(trace: Trace) -> Timings | None:
    requests = trace.requests.pick(trace.requests.service_s > 0)
    if not len(requests):
        return _of_steps(trace)
    company = requests.company
    if np.isnan(company).all():
        company = _company_by_step(trace)[trace.steps_at(requests.arrived_s)]
    around = moving_mean(company, NEIGHBOURS)
    others = (around * (2 * NEIGHBOURS + 1) - company) / (2 * NEIGHBOURS)
    columns = (requests.service_s, requests.prompt_tokens, requests.output_tokens, company, others)
    every = -(-len(requests) // MOST_FITTED)
    return Timings(*(each[::every] for each in (*columns, np.ones(len(requests)))))


def fit_replica_model(timings: Timings, slots: int, profile: ReplicaModel | None = None) -> ReplicaModel:
    """A profile lends its slowdown, which it measured at every size of batch."""
    tokens = filled(timings.prompt_tokens, 0), filled(timings.output_tokens, 0)
    means = [float(np.average(each, weights=timings.weights)) for each in tokens]
    pace, assumed = ReplicaModel(1, 0, 0, means[0], means[1]), ""
    company, load = filled(timings.company, 1), filled(timings.load, 1)
    if np.isnan(timings.company).all():
        assumed = "Requests take as long as they did, however full a replica is: the traffic does not say."
    elif profile:
        pace = replace(pace, slowdown=profile.slowdown, assumptions=profile.assumptions)
    elif not company.std() > 0.1:
        pace = replace(pace, slowdown=_line(ASSUMED_SLOPE))
        assumed = (
            f"Each further request on a replica slows all by {ASSUMED_SLOPE:.1%}. `profile` measures it."
        )
    elif (fullest := np.percentile(company, 99)) < 0.6 * slots:
        assumed = (
            f"A replica seldom had more than {fullest:.0f} of its {slots} slots in use. Beyond that, its "
            "slowdown is taken to go on in a straight line. `profile` measures it."
        )
    learns = not profile and company.std() > 0.1
    # The company that a request meets at first is only a hint of what it has throughout.
    instrument = load if _correlation(load, company) * np.sqrt(len(load)) >= CONVINCING else company
    for _ in range(ROUNDS):
        stretched = pace.slowdown_at(company)
        pace = _with_token_times(pace, tokens, stretched, timings)
        if learns:
            pace = replace(pace, slowdown=_line(_slope(pace.alone_s(*tokens), company, instrument, timings)))
    pace = _with_token_times(pace, tokens, pace.slowdown_at(company), timings)
    return replace(pace, assumptions=(*pace.assumptions, assumed) if assumed else pace.assumptions)


def service_by_step(trace: Trace) -> Floats:
    """The mean time for which a request held its slot, from whatever tells it."""
    gauge = trace.gauge
    timed = trace.requests.pick(trace.requests.service_s > 0)
    steps = trace.steps_at(timed.arrived_s)
    sums_s, counted = (np.bincount(steps, each, len(trace.counts)) for each in (timed.service_s, None))
    service_s = np.where(counted, sums_s / np.maximum(1, counted), np.nan)
    service_s = np.where(np.isnan(gauge(Gauge.SERVICE_TIME)), service_s, gauge(Gauge.SERVICE_TIME))
    after_waiting = gauge(Gauge.LATENCY) - np.nan_to_num(gauge(Gauge.QUEUE_TIME))
    service_s = np.where(np.isnan(service_s), after_waiting, service_s)
    if np.isnan(service_s).all():
        # Little's law, over long enough for the requests that began to have ended.
        reach, both = int(300 // trace.step_s), gauge(Gauge.RUNNING) * 0 + trace.counts * 0
        running, arrivals = (moving_mean(each + both, reach) for each in (gauge(Gauge.RUNNING), trace.counts))
        service_s = running * trace.step_s / np.where(arrivals > 0, arrivals, np.nan)
    return np.where(service_s > 0, service_s, np.nan)


def _of_steps(trace: Trace) -> Timings | None:
    service_s = service_by_step(trace)
    if not len(kept := np.flatnonzero((service_s > 0) & (trace.counts > 0))):
        return None
    kept = kept[:: -(-len(kept) // MOST_FITTED)]
    prompt, output, ready = map(trace.gauge, (Gauge.PROMPT_TOKENS, Gauge.OUTPUT_TOKENS, Gauge.READY))
    columns = (service_s, prompt, output, _company_by_step(trace), trace.counts / np.maximum(1, ready))
    return Timings(*(each[kept] for each in (*columns, trace.counts)))


def _company_by_step(trace: Trace) -> Floats:
    running = trace.gauge(Gauge.RUNNING)
    running = np.where(np.isnan(running), service_by_step(trace) * trace.counts / trace.step_s, running)
    ready = np.maximum(1, trace.gauge(Gauge.READY))
    # A request meets the others, and adds itself to one replica.
    return np.asarray(np.maximum(1, (running + 1) / ready))


def _with_token_times(
    pace: ReplicaModel, tokens: tuple[Floats, Floats], stretched: Floats, timings: Timings
) -> ReplicaModel:
    """Least squares with no negative time. Of equal fits, the one that grows with the tokens."""
    terms = np.column_stack([tokens[1], tokens[0], np.ones(len(timings))]) * stretched[:, None]
    # A longer request's time varies more.
    scale = np.sqrt(timings.weights / np.maximum(pace.alone_s(*tokens) * stretched, 1e-6))
    best, least = np.zeros(3), np.inf
    for chosen in (list(each) for size in (1, 2, 3) for each in combinations(range(3), size)):
        times = np.zeros(3)
        times[chosen] = np.linalg.lstsq(terms[:, chosen] * scale[:, None], timings.service_s * scale)[0]
        error = np.sum(((terms @ times - timings.service_s) * scale) ** 2) + 1e-12
        if (times[chosen] > 0).all() and (terms @ times > 0).all() and error < 0.995 * least:
            best, least = times, error
    best *= timings.weights @ timings.service_s / (timings.weights @ (terms @ best))
    return replace(pace, output_token_s=float(best[0]), prompt_token_s=float(best[1]), fixed_s=float(best[2]))


def _slope(alone_s: Floats, company: Floats, instrument: Floats, timings: Timings) -> float:
    stretched, weights = timings.service_s / alone_s, timings.weights * alone_s
    swing = (instrument - np.average(instrument, weights=weights)) * weights
    rise = swing @ stretched / (swing @ company)
    at_one = np.average(stretched - rise * (company - 1), weights=weights)
    return float(np.clip(rise / at_one, 0, STEEPEST)) if at_one > 0 else STEEPEST


def _line(slope: float) -> tuple[tuple[float, float], ...]:
    return (1, 1), (2, 1 + slope)


def _correlation(one: Floats, other: Floats) -> float:
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) > 1e-9 and np.ptp(other) > 1e-9 else 0
