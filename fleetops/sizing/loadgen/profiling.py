"""Profiles one replica: first with single requests, and then at doubling concurrency."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate

from fleetops.errors import Refusal
from fleetops.sizing.loadgen.client import Client, Result, TargetServer
from fleetops.sizing.loadgen.closed_loop import ConcurrencyLevel, RequestFailed, measure_level, send_or_raise
from fleetops.sizing.loadgen.preflight import connect, raise_file_limit
from fleetops.sizing.performance.replica_model import (
    WORTHWHILE_GAIN,
    ReplicaModel,
    rising_curve,
    worthwhile_slots,
)
from serving.protocol.messages import Task

SHORT_PROMPT_TOKENS = 16
# Enough longer than the short prompt for the difference to be measurable.
MIN_LONG_PROMPT_TOKENS = 96
REPEATS = 5
# Each concurrency level is measured for this share of the time limit.
WINDOW_SHARE = 1 / 40
MAX_SWING = 1.25
NO_TIME = "There was no time to measure concurrency {}. Allow longer with --for."


@dataclass(frozen=True)
class ProfilePlan:
    prompt_tokens: int = 128
    output_tokens: int = 64
    max_concurrency: int = 256
    limit_s: float = 120
    # Shown if throughput is still growing at `max_concurrency`.
    remedy: str = "Raise --max-concurrency to measure further."


@dataclass
class Measurement:
    model: str
    task: Task
    # The model of a request alone, with no slowdown curve.
    alone: ReplicaModel
    levels: list[ConcurrencyLevel] = field(default_factory=list)
    # How many requests the server runs at once, if more were seen to queue inside it.
    batch_limit: int | None = None
    # Why profiling stopped, unless throughput had stopped growing.
    cut_short: str = ""
    notes: list[str] = field(default_factory=list)

    def slowdown(self, level: ConcurrencyLevel) -> float:
        return level.latency_s / self.alone.alone_s(level.prompt_tokens, level.output_tokens)

    @property
    def slots(self) -> int:
        within = (each for each in self.levels if each.concurrency <= (self.batch_limit or each.concurrency))
        return worthwhile_slots((each.concurrency, self.slowdown(each)) for each in within)

    @property
    def still_growing(self) -> bool:
        """Whether throughput was still growing at the last level, which makes `slots` a lower bound."""
        return self.slots != self.batch_limit and self.slots == self.levels[-1].concurrency

    @property
    def why_slots(self) -> str:
        if self.slots == self.batch_limit:
            return f"The server runs {self.batch_limit} requests at once, and queues any more."
        slowdowns = {each.concurrency: self.slowdown(each) for each in self.levels}
        if (more := min((each for each in slowdowns if each > self.slots), default=None)) is None:
            return f"That is the highest concurrency measured, and more may be better. {self.cut_short}"
        longer = slowdowns[more] / slowdowns[self.slots]
        return (
            f"With {more}, throughput changes by {more / self.slots / longer - 1:+.0%}, and a request takes "
            f"{longer:.1f} times as long. A doubling of slots should add {WORTHWHILE_GAIN - 1:.0%}."
        )

    @property
    def replica_model(self) -> ReplicaModel:
        curve = rising_curve((each.concurrency, self.slowdown(each)) for each in self.levels)
        notes = list(self.notes)
        if len(curve) == 1:
            notes.append("The profile measured only requests alone, so no slowdown is assumed.")
        elif self.still_growing:
            notes.append(
                f"The profile ended at {self.slots} requests at once, while throughput still grew. "
                "Beyond that, the slowdown is extrapolated in a straight line."
            )
        return replace(self.alone, slowdown=curve, slots=self.slots, assumptions=tuple(notes))


def profile(
    server: TargetServer, plan: ProfilePlan, on_level: Callable[[ConcurrencyLevel], None] = lambda _: None
) -> Measurement:
    raise_file_limit(plan.max_concurrency)
    return asyncio.run(_profile(server, plan, on_level))


async def _profile(
    server: TargetServer, plan: ProfilePlan, on_level: Callable[[ConcurrencyLevel], None]
) -> Measurement:
    measurement, ends_at = None, time.monotonic() + plan.limit_s
    concurrency: int | None = 1
    try:
        async with asyncio.timeout(plan.limit_s), connect(server) as client:
            size = Result(plan.prompt_tokens, plan.output_tokens if client.generates else 0)
            window_s = plan.limit_s * WINDOW_SHARE
            measurement = await _measure_alone(client, size, window_s)
            on_level(measurement.levels[0])
            while concurrency := _next_concurrency(measurement, plan):
                # A level needs one request's time to warm up, and another to finish.
                if time.monotonic() + window_s + 2 * measurement.levels[-1].latency_s > ends_at:
                    measurement.cut_short = NO_TIME.format(concurrency)
                    break
                on_level(level := await measure_level(client, concurrency, size, window_s))
                measurement.levels = sorted([*measurement.levels, level], key=lambda each: each.concurrency)
            with suppress(RequestFailed):
                _check_stability(measurement, await _measure_alone(client, size, window_s))
    except TimeoutError:
        if measurement is None:
            raise Refusal(
                f"{server.url} answered too few requests in {plan.limit_s:g} s. "
                "Allow longer with --for, or lower --output-tokens."
            ) from None
        if concurrency:
            measurement.cut_short = NO_TIME.format(concurrency)
    except RequestFailed as error:
        if measurement is None:
            raise Refusal(
                f"{server.url} failed a request of the size set by --prompt-tokens and --output-tokens. "
                f"{error}"
            ) from None
        measurement.cut_short = f"A request failed at concurrency {concurrency}. {error}"
    measurement.batch_limit = _confirmed_batch_limit(measurement)
    return measurement


def _next_concurrency(measurement: Measurement, plan: ProfilePlan) -> int | None:
    highest, batch_limit = measurement.levels[-1].concurrency, _apparent_batch_limit(measurement.levels)
    if batch_limit and all(each.concurrency != batch_limit for each in measurement.levels):
        return batch_limit
    # One poor doubling may be noise, or a kernel tuned for a single request. Two mean a plateau.
    if (highest >= 4 * measurement.slots and not _still_gaining(measurement)) or _confirmed_batch_limit(
        measurement
    ):
        return None
    if highest >= plan.max_concurrency:
        measurement.cut_short = plan.remedy
        return None
    return min(2 * highest, plan.max_concurrency)


def _still_gaining(measurement: Measurement) -> bool:
    before, last = (each.concurrency / measurement.slowdown(each) for each in measurement.levels[-2:])
    return last >= before * WORTHWHILE_GAIN


def _apparent_batch_limit(levels: list[ConcurrencyLevel]) -> int | None:
    highest = levels[-1]
    return highest.writing if highest.writing and highest.writing <= 0.75 * highest.concurrency else None


def _confirmed_batch_limit(measurement: Measurement) -> int | None:
    """Few streams also decode at once if prefill dominates. A real limit has all the throughput as well."""
    batch_limit, levels = _apparent_batch_limit(measurement.levels), measurement.levels
    throughputs = {each.concurrency: each.concurrency / measurement.slowdown(each) for each in levels}
    if batch_limit and throughputs.get(batch_limit, 0) >= 0.9 * throughputs[max(throughputs)]:
        return batch_limit
    return None


async def _measure_alone(client: Client, size: Result, window_s: float) -> Measurement:
    """Finds the token times from total latencies, since servers differ in when they send a first chunk."""
    typical = await measure_level(client, 1, size, window_s)
    min_output = min(1, size.output_tokens)
    short, long = [
        await _fastest(client, Result(tokens, min_output))
        for tokens in (SHORT_PROMPT_TOKENS, max(size.prompt_tokens, MIN_LONG_PROMPT_TOKENS))
    ]
    extra_tokens = max(1, long.prompt_tokens - short.prompt_tokens)
    prompt_token_s = max(0, long.latency_s - short.latency_s) / extra_tokens
    base_s = max(0, short.latency_s - prompt_token_s * short.prompt_tokens)
    decode_s = max(0, typical.latency_s - base_s - prompt_token_s * typical.prompt_tokens)
    token_s = decode_s / (typical.output_tokens - 1) if typical.output_tokens >= 2 else 0
    sizes = (typical.prompt_tokens, typical.output_tokens)
    times_s = (max(0, base_s - token_s), prompt_token_s, token_s)
    # Scale the noisy parts so that they add up to the latency that was measured.
    correction = typical.latency_s / ReplicaModel(*times_s, *sizes).typical_s
    fixed_s, prompt_token_s, token_s = (each * correction for each in times_s)
    alone = ReplicaModel(fixed_s, prompt_token_s, token_s, *sizes)
    notes = []
    if not typical.counted:
        notes.append("The server did not report usage, so the profile's token counts are estimates.")
    if typical.output_tokens < 0.9 * size.output_tokens:
        notes.append(
            f"The server ended its answers after {typical.output_tokens:.0f} of {size.output_tokens} tokens, "
            "so longer ones are assumed to have the same inter-token latency."
        )
    if client.generates and not token_s:
        notes.append("The answers were too short to time, so an output token is assumed to take no time.")
    return Measurement(client.server.model, client.style.task, alone, [typical], notes=notes)


async def _fastest(client: Client, size: Result) -> Result:
    """Returns the fastest of several tries, since noise only adds time."""
    results = [await send_or_raise(client, replace(size)) for _ in range(REPEATS)]
    return min(results, key=lambda each: each.latency_s)


def _check_stability(measurement: Measurement, again: Measurement) -> None:
    """Keeps the faster of two single-request baselines, and adds a note if the replica's speed varied."""
    drift = measurement.slowdown(again.levels[0])
    if drift < 1:
        measurement.alone, measurement.levels[0] = again.alone, again.levels[0]
    # More concurrency never speeds a request up, so a dip in the slowdown is noise.
    slowdowns = [measurement.slowdown(each) for each in measurement.levels]
    dip = max(highest / each for highest, each in zip(accumulate(slowdowns, max), slowdowns, strict=True))
    if (swing := max(drift, 1 / drift, dip)) > MAX_SWING:
        measurement.notes.append(
            f"The replica's speed varied by a factor of {swing:.1f} while it was profiled, so the profile is "
            "rough. Something else may have been using the replica or its host."
        )
