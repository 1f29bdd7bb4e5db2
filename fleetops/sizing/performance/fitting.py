"""Fits a ReplicaModel to the service times of real requests."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from fleetops.sizing.performance.replica_model import ReplicaModel
from fleetops.sizing.traffic.trace import Floats, Gauge, Trace, filled, moving_mean

MAX_SAMPLES = 50_000
NEIGHBOURS = 15
# Load serves as the instrument only if its correlation with concurrency is this many standard errors.
MIN_Z_SCORE = 4
# The slowdown for each further request on a replica. At 1, batching gains nothing.
ASSUMED_SLOPE, MAX_SLOPE = 0.035, 1
ROUNDS = 4


@dataclass(frozen=True)
class Timings:
    """Samples to fit: single requests, or the means of a trace's steps. Unknown values are NaN."""

    service_s: Floats
    prompt_tokens: Floats
    output_tokens: Floats
    concurrency: Floats
    # An instrumental variable: it affects a request's concurrency, and the request's length cannot affect it.
    load: Floats
    weights: Floats

    def __len__(self) -> int:
        return len(self.service_s)


def timings_of(trace: Trace) -> Timings | None:
    requests = trace.requests.pick(trace.requests.service_s > 0)
    if not len(requests):
        return _timings_by_step(trace)
    concurrency = requests.concurrency
    if np.isnan(concurrency).all():
        concurrency = _concurrency_by_step(trace)[trace.steps_at(requests.arrived_s)]
    local_mean = moving_mean(concurrency, NEIGHBOURS)
    others = (local_mean * (2 * NEIGHBOURS + 1) - concurrency) / (2 * NEIGHBOURS)
    columns = (requests.service_s, requests.prompt_tokens, requests.output_tokens, concurrency, others)
    every = -(-len(requests) // MAX_SAMPLES)
    return Timings(*(each[::every] for each in (*columns, np.ones(len(requests)))))


def fit_replica_model(timings: Timings, slots: int, profile: ReplicaModel | None = None) -> ReplicaModel:
    """Fits the token times, and also the slowdown unless a profile has measured it."""
    tokens = filled(timings.prompt_tokens, 0), filled(timings.output_tokens, 0)
    means = [float(np.average(each, weights=timings.weights)) for each in tokens]
    model, assumed = ReplicaModel(1, 0, 0, means[0], means[1]), ""
    concurrency, load = filled(timings.concurrency, 1), filled(timings.load, 1)
    if np.isnan(timings.concurrency).all():
        assumed = "A request takes as long however full its replica is: the traffic has no concurrency data."
    elif profile:
        model = replace(model, slowdown=profile.slowdown, assumptions=profile.assumptions)
    elif not concurrency.std() > 0.1:
        model = replace(model, slowdown=((1, 1), (2, 1 + ASSUMED_SLOPE)))
        assumed = (
            f"Each further request on a replica slows all by {ASSUMED_SLOPE:.1%}. `profile` measures it."
        )
    elif (p99 := np.percentile(concurrency, 99)) < 0.6 * slots:
        assumed = (
            f"A replica seldom had more than {p99:.0f} of its {slots} slots in use. Beyond that, its "
            "slowdown is extrapolated in a straight line. `profile` measures it."
        )
    fit_slope = not profile and concurrency.std() > 0.1
    # Concurrency at a request's start is a noisy measure of its mean, which would bias the slope towards 0.
    instrument = load if _correlation(load, concurrency) * np.sqrt(len(load)) >= MIN_Z_SCORE else concurrency
    for _ in range(ROUNDS):
        model = _fit_token_times(model, tokens, model.slowdown_at(concurrency), timings)
        if fit_slope:
            slope = _fit_slope(model.alone_s(*tokens), concurrency, instrument, timings)
            model = replace(model, slowdown=((1, 1), (2, 1 + slope)))
    model = _fit_token_times(model, tokens, model.slowdown_at(concurrency), timings)
    return replace(model, assumptions=(*model.assumptions, assumed) if assumed else model.assumptions)


def service_by_step(trace: Trace) -> Floats:
    """Returns each step's mean service time: from a gauge, timed requests, latency, or Little's law."""
    gauge = trace.gauge
    timed = trace.requests.pick(trace.requests.service_s > 0)
    steps = trace.steps_at(timed.arrived_s)
    sums_s, counted = (np.bincount(steps, each, len(trace.counts)) for each in (timed.service_s, None))
    service_s = np.where(counted, sums_s / np.maximum(1, counted), np.nan)
    service_s = np.where(np.isnan(gauge(Gauge.SERVICE_TIME)), service_s, gauge(Gauge.SERVICE_TIME))
    after_waiting = gauge(Gauge.LATENCY) - np.nan_to_num(gauge(Gauge.QUEUE_TIME))
    service_s = np.where(np.isnan(service_s), after_waiting, service_s)
    if np.isnan(service_s).all():
        # Average over minutes, so that the requests that began have ended. Use only steps that have both.
        running = gauge(Gauge.RUNNING)
        radius, mask = int(300 // trace.step_s), (running + trace.counts) * 0
        running, arrivals = (moving_mean(each + mask, radius) for each in (running, trace.counts))
        service_s = running * trace.step_s / np.where(arrivals > 0, arrivals, np.nan)
    return np.where(service_s > 0, service_s, np.nan)


def _timings_by_step(trace: Trace) -> Timings | None:
    service_s = service_by_step(trace)
    if not len(kept := np.flatnonzero((service_s > 0) & (trace.counts > 0))):
        return None
    kept = kept[:: -(-len(kept) // MAX_SAMPLES)]
    prompt, output, ready = map(trace.gauge, (Gauge.PROMPT_TOKENS, Gauge.OUTPUT_TOKENS, Gauge.READY))
    columns = (service_s, prompt, output, _concurrency_by_step(trace), trace.counts / np.maximum(1, ready))
    return Timings(*(each[kept] for each in (*columns, trace.counts)))


def _concurrency_by_step(trace: Trace) -> Floats:
    running = trace.gauge(Gauge.RUNNING)
    running = np.where(np.isnan(running), service_by_step(trace) * trace.counts / trace.step_s, running)
    ready = np.maximum(1, trace.gauge(Gauge.READY))
    # An arriving request adds itself to those already running.
    return np.asarray(np.maximum(1, (running + 1) / ready))


def _fit_token_times(
    model: ReplicaModel, tokens: tuple[Floats, Floats], slowdowns: Floats, timings: Timings
) -> ReplicaModel:
    """Non-negative least squares. Of fits that are about as good, it prefers per-token to fixed time."""
    terms = np.column_stack([tokens[1], tokens[0], np.ones(len(timings))]) * slowdowns[:, None]
    # A longer request's time varies more.
    scale = np.sqrt(timings.weights / np.maximum(model.alone_s(*tokens) * slowdowns, 1e-6))
    best, best_error = np.zeros(3), np.inf
    for chosen in (list(each) for size in (1, 2, 3) for each in combinations(range(3), size)):
        times = np.zeros(3)
        times[chosen] = np.linalg.lstsq(terms[:, chosen] * scale[:, None], timings.service_s * scale)[0]
        error = np.sum(((terms @ times - timings.service_s) * scale) ** 2) + 1e-12
        if (times[chosen] > 0).all() and (terms @ times > 0).all() and error < 0.995 * best_error:
            best, best_error = times, error
    best *= timings.weights @ timings.service_s / (timings.weights @ (terms @ best))
    output_token_s, prompt_token_s, fixed_s = best.tolist()
    return replace(model, fixed_s=fixed_s, prompt_token_s=prompt_token_s, output_token_s=output_token_s)


def _fit_slope(alone_s: Floats, concurrency: Floats, instrument: Floats, timings: Timings) -> float:
    slowdowns, weights = timings.service_s / alone_s, timings.weights * alone_s
    deviation = (instrument - np.average(instrument, weights=weights)) * weights
    rise = deviation @ slowdowns / (deviation @ concurrency)
    at_one = np.average(slowdowns - rise * (concurrency - 1), weights=weights)
    return float(np.clip(rise / at_one, 0, MAX_SLOPE)) if at_one > 0 else MAX_SLOPE


def _correlation(one: Floats, other: Floats) -> float:
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) > 1e-9 and np.ptp(other) > 1e-9 else 0
