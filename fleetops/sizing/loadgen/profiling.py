"""Measuring one replica: alone, and then at rising concurrency."""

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
# Enough more than that to be timed.
MIN_LONG_PROMPT_TOKENS = 96
REPEATS = 5
# Of the whole time, for each level's window.
WINDOW_SHARE = 1 / 40
MAX_SWING = 1.25
NO_TIME = "There was no time for {} at once; --for allows longer."


@dataclass(frozen=True)
class ProfilePlan:
    prompt_tokens: int = 128
    output_tokens: int = 64
    max_concurrency: int = 256
    limit_s: float = 120
    # Said if throughput is still growing at the most concurrency.
    remedy: str = "--max-concurrency allows more."


@dataclass
class Measurement:
    model: str
    task: Task
    # It has no slowdown yet.
    alone: ReplicaModel
    levels: list[ConcurrencyLevel] = field(default_factory=list)
    # What the server runs at once, where more were seen to wait inside it.
    batch_limit: int | None = None
    # Why it went no higher, if that was not for throughput having stopped growing.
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
        """Then `slots` is only the least that is worth having."""
        return self.slots != self.batch_limit and self.slots == self.levels[-1].concurrency

    @property
    def why_slots(self) -> str:
        if self.slots == self.batch_limit:
            return f"The server runs {self.batch_limit} at once, and any more wait inside it."
        slowdowns = {each.concurrency: self.slowdown(each) for each in self.levels}
        if (more := min((each for each in slowdowns if each > self.slots), default=None)) is None:
            return f"That is the most that was measured, and more may be better. {self.cut_short}"
        longer = slowdowns[more] / slowdowns[self.slots]
        return (
            f"With {more}, throughput changes by {more / self.slots / longer - 1:+.0%}, and a request takes "
            f"{longer:.1f} times as long. Twice the slots should add {WORTHWHILE_GAIN - 1:.0%}."
        )

    @property
    def replica_model(self) -> ReplicaModel:
        curve = rising_curve((each.concurrency, self.slowdown(each)) for each in self.levels)
        notes = list(self.notes)
        if len(curve) == 1:
            notes.append("The profile measured only requests alone, so company is taken not to slow them.")
        elif self.still_growing:
            notes.append(
                f"The profile ended at {self.slots} requests at once, while throughput still grew. "
                "With more, the slowdown is taken to go on in a straight line."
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
                # A level takes a request's time to fill, and another to end.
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
                f"{server.url} fails a request of the size that --prompt-tokens and --output-tokens set. "
                f"{error}"
            ) from None
        measurement.cut_short = f"With {concurrency} at once, a request went unanswered. {error}"
    measurement.batch_limit = _confirmed_batch_limit(measurement)
    return measurement


def _next_concurrency(measurement: Measurement, plan: ProfilePlan) -> int | None:
    highest, batch_limit = measurement.levels[-1].concurrency, _apparent_batch_limit(measurement.levels)
    if batch_limit and all(each.concurrency != batch_limit for each in measurement.levels):
        return batch_limit
    # One poor step may be noise, or a kernel that suits a single request. Two are a plateau.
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
    """Few streams write at once also where reading prompts is most of the work, but then more gain."""
    batch_limit = _apparent_batch_limit(measurement.levels)
    throughputs = {
        each.concurrency: each.concurrency / measurement.slowdown(each) for each in measurement.levels
    }
    return (
        batch_limit
        if batch_limit and throughputs.get(batch_limit, 0) >= 0.9 * throughputs[max(throughputs)]
        else None
    )


async def _measure_alone(client: Client, size: Result, window_s: float) -> Measurement:
    """Only whole latencies are compared, since servers differ in when they send a first chunk."""
    typical = await measure_level(client, 1, size, window_s)
    min_output = min(1, size.output_tokens)
    short, long = [
        await _fastest(client, Result(tokens, min_output))
        for tokens in (SHORT_PROMPT_TOKENS, max(size.prompt_tokens, MIN_LONG_PROMPT_TOKENS))
    ]
    prompt_token_s = max(0, long.latency_s - short.latency_s) / max(
        1, long.prompt_tokens - short.prompt_tokens
    )
    base_s = max(0, short.latency_s - prompt_token_s * short.prompt_tokens)
    decode_s = max(0, typical.latency_s - base_s - prompt_token_s * typical.prompt_tokens)
    token_s = decode_s / (typical.output_tokens - 1) if typical.output_tokens >= 2 else 0
    sizes = (typical.prompt_tokens, typical.output_tokens)
    times_s = (max(0, base_s - token_s), prompt_token_s, token_s)
    # Whatever noise did to the parts, they add up to the request that was measured.
    correction = typical.latency_s / ReplicaModel(*times_s, *sizes).typical_s
    fixed_s, prompt_token_s, token_s = (each * correction for each in times_s)
    alone = ReplicaModel(fixed_s, prompt_token_s, token_s, *sizes)
    measurement = Measurement(client.server.model, client.style.task, alone, [typical])
    if not typical.counted:
        measurement.notes.append("The server did not count tokens, so the profile's counts are estimates.")
    if typical.output_tokens < 0.9 * size.output_tokens:
        measurement.notes.append(
            f"The server ended its answers after {typical.output_tokens:.0f} of {size.output_tokens} tokens, "
            "so longer ones are taken to go on at the same pace."
        )
    if client.generates and not token_s:
        measurement.notes.append(
            "The answers were too short to time, so an output token is taken to cost nothing."
        )
    return measurement


async def _fastest(client: Client, size: Result) -> Result:
    """Noise only ever adds time."""
    results = [await send_or_raise(client, replace(size)) for _ in range(REPEATS)]
    return min(results, key=lambda each: each.latency_s)


def _check_stability(measurement: Measurement, again: Measurement) -> None:
    """Every slowdown is relative to a request alone, so that is measured twice, and the quicker is kept."""
    drift = measurement.slowdown(again.levels[0])
    if drift < 1:
        measurement.alone, measurement.levels[0] = again.alone, again.levels[0]
    # Company never speeds a request up.
    slowdowns = [measurement.slowdown(each) for each in measurement.levels]
    dip = max(highest / each for highest, each in zip(accumulate(slowdowns, max), slowdowns, strict=True))
    if (swing := max(drift, 1 / drift, dip)) > MAX_SWING:
        measurement.notes.append(
            f"The replica's speed swung by a factor of {swing:.1f} while it was profiled, so the profile is "
            "rough. Something else may have been using the replica or its host."
        )
