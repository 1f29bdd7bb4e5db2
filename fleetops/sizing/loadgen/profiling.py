"""Measuring one replica: alone, and then at rising concurrency."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate

from fleetops.errors import Refusal
from fleetops.sizing.loadgen.client import Client, Result, TargetServer
from fleetops.sizing.loadgen.closed_loop import ConcurrencyLevel, Unanswered, answered, hold
from fleetops.sizing.loadgen.preflight import connected, make_room
from fleetops.sizing.performance.replica_model import (
    WORTHWHILE_GAIN,
    ReplicaModel,
    rising_curve,
    worthwhile_slots,
)
from serving.protocol.messages import Task

SHORT_PROMPT_TOKENS = 16
# Enough more than that to be timed.
LEAST_LONG_PROMPT_TOKENS = 96
REPEATS = 5
# Of the whole time, for each level's window.
WINDOW_SHARE = 1 / 40
MOST_SWING = 1.25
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
    room: int | None = None
    # Why it went no higher, if that was not for throughput having stopped growing.
    cut_short: str = ""
    notes: list[str] = field(default_factory=list)

    def slowdown(self, level: ConcurrencyLevel) -> float:
        return level.latency_s / self.alone.alone_s(level.prompt_tokens, level.output_tokens)

    @property
    def slots(self) -> int:
        within = (each for each in self.levels if each.concurrency <= (self.room or each.concurrency))
        return worthwhile_slots((each.concurrency, self.slowdown(each)) for each in within)

    @property
    def still_growing(self) -> bool:
        """Then `slots` is only the least that is worth having."""
        return self.slots != self.room and self.slots == self.levels[-1].concurrency

    @property
    def why_slots(self) -> str:
        if self.slots == self.room:
            return f"The server runs {self.room} at once, and any more wait inside it."
        slowdowns = {each.concurrency: self.slowdown(each) for each in self.levels}
        if (more := min((each for each in slowdowns if each > self.slots), default=None)) is None:
            return f"That is the most that was measured, and more may be better. {self.cut_short}"
        longer = slowdowns[more] / slowdowns[self.slots]
        return (
            f"With {more}, throughput changes by {more / self.slots / longer - 1:+.0%}, and a request takes "
            f"{longer:.1f} times as long. Twice the slots should add {WORTHWHILE_GAIN - 1:.0%}."
        )

    @property
    def pace(self) -> ReplicaModel:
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
    server: TargetServer, plan: ProfilePlan, tell: Callable[[ConcurrencyLevel], None] = lambda _: None
) -> Measurement:
    make_room(plan.max_concurrency)
    return asyncio.run(_profile(server, plan, tell))


async def _profile(
    server: TargetServer, plan: ProfilePlan, tell: Callable[[ConcurrencyLevel], None]
) -> Measurement:
    found, ends_at = None, time.monotonic() + plan.limit_s
    concurrency: int | None = 1
    try:
        async with asyncio.timeout(plan.limit_s), connected(server) as client:
            size = Result(plan.prompt_tokens, plan.output_tokens if client.generates else 0)
            window_s = plan.limit_s * WINDOW_SHARE
            found = await _alone(client, size, window_s)
            tell(found.levels[0])
            while concurrency := _next_concurrency(found, plan):
                # A level takes a request's time to fill, and another to end.
                if time.monotonic() + window_s + 2 * found.levels[-1].latency_s > ends_at:
                    found.cut_short = NO_TIME.format(concurrency)
                    break
                tell(level := await hold(client, concurrency, size, window_s))
                found.levels = sorted([*found.levels, level], key=lambda each: each.concurrency)
            with suppress(Unanswered):
                _reconcile(found, await _alone(client, size, window_s))
    except TimeoutError:
        if found is None:
            raise Refusal(
                f"{server.url} answered too few requests in {plan.limit_s:g} s. "
                "Allow longer with --for, or lower --output-tokens."
            ) from None
        if concurrency:
            found.cut_short = NO_TIME.format(concurrency)
    except Unanswered as error:
        if found is None:
            raise Refusal(
                f"{server.url} fails a request of the size that --prompt-tokens and --output-tokens set. "
                f"{error}"
            ) from None
        found.cut_short = f"With {concurrency} at once, a request went unanswered. {error}"
    found.room = _confirmed_room(found)
    return found


def _next_concurrency(found: Measurement, plan: ProfilePlan) -> int | None:
    highest, room = found.levels[-1].concurrency, _apparent_room(found.levels)
    if room and all(each.concurrency != room for each in found.levels):
        return room
    # One poor step may be noise, or a kernel that suits a single request. Two are a plateau.
    if (highest >= 4 * found.slots and not _still_gaining(found)) or _confirmed_room(found):
        return None
    if highest >= plan.max_concurrency:
        found.cut_short = plan.remedy
        return None
    return min(2 * highest, plan.max_concurrency)


def _still_gaining(found: Measurement) -> bool:
    before, last = (each.concurrency / found.slowdown(each) for each in found.levels[-2:])
    return last >= before * WORTHWHILE_GAIN


def _apparent_room(levels: list[ConcurrencyLevel]) -> int | None:
    highest = levels[-1]
    return highest.writing if highest.writing and highest.writing <= 0.75 * highest.concurrency else None


def _confirmed_room(found: Measurement) -> int | None:
    """Few streams write at once also where reading prompts is most of the work, but then more gain."""
    room = _apparent_room(found.levels)
    throughputs = {each.concurrency: each.concurrency / found.slowdown(each) for each in found.levels}
    return room if room and throughputs.get(room, 0) >= 0.9 * throughputs[max(throughputs)] else None


async def _alone(client: Client, size: Result, window_s: float) -> Measurement:
    """Only whole latencies are compared, since servers differ in when they send a first chunk."""
    typical = await hold(client, 1, size, window_s)
    least_output = min(1, size.output_tokens)
    short, long = [
        await _quickest(client, Result(tokens, least_output))
        for tokens in (SHORT_PROMPT_TOKENS, max(size.prompt_tokens, LEAST_LONG_PROMPT_TOKENS))
    ]
    prompt_token_s = max(0, long.latency_s - short.latency_s) / max(
        1, long.prompt_tokens - short.prompt_tokens
    )
    base_s = max(0, short.latency_s - prompt_token_s * short.prompt_tokens)
    writing_s = max(0, typical.latency_s - base_s - prompt_token_s * typical.prompt_tokens)
    token_s = writing_s / (typical.output_tokens - 1) if typical.output_tokens >= 2 else 0
    sizes = (typical.prompt_tokens, typical.output_tokens)
    times_s = (max(0, base_s - token_s), prompt_token_s, token_s)
    # Whatever noise did to the parts, they add up to the request that was measured.
    correction = typical.latency_s / ReplicaModel(*times_s, *sizes).usual_s
    fixed_s, prompt_token_s, token_s = (each * correction for each in times_s)
    alone = ReplicaModel(fixed_s, prompt_token_s, token_s, *sizes)
    found = Measurement(client.server.model, client.manner.task, alone, [typical])
    if not typical.counted:
        found.notes.append("The server did not count tokens, so the profile's counts are estimates.")
    if typical.output_tokens < 0.9 * size.output_tokens:
        found.notes.append(
            f"The server ended its answers after {typical.output_tokens:.0f} of {size.output_tokens} tokens, "
            "so longer ones are taken to go on at the same pace."
        )
    if client.generates and not token_s:
        found.notes.append("The answers were too short to time, so an output token is taken to cost nothing.")
    return found


async def _quickest(client: Client, size: Result) -> Result:
    """Noise only ever adds time."""
    results = [await answered(client, replace(size)) for _ in range(REPEATS)]
    return min(results, key=lambda each: each.latency_s)


def _reconcile(found: Measurement, again: Measurement) -> None:
    """Every slowdown is relative to a request alone, so that is measured twice, and the quicker is kept."""
    drift = found.slowdown(again.levels[0])
    if drift < 1:
        found.alone, found.levels[0] = again.alone, again.levels[0]
    # Company never speeds a request up.
    slowdowns = [found.slowdown(each) for each in found.levels]
    dip = max(highest / each for highest, each in zip(accumulate(slowdowns, max), slowdowns, strict=True))
    if (swing := max(drift, 1 / drift, dip)) > MOST_SWING:
        found.notes.append(
            f"The replica's speed swung by a factor of {swing:.1f} while it was profiled, so the profile is "
            "rough. Something else may have been using the replica or its host."
        )
