"""Counts logged requests by the second, and keeps them or a sample. Their order makes no difference."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from fleetops.durations import describe
from fleetops.sizing.importers.database import Database
from fleetops.sizing.importers.hints import TOKENS, Detail, Moment
from fleetops.sizing.importers.layout import Layout
from fleetops.sizing.importers.merging import coarse_enough_s
from fleetops.sizing.importers.names import key
from fleetops.sizing.importers.rows import sql_name
from fleetops.sizing.traffic.bursts import is_steady
from fleetops.sizing.traffic.trace import Floats, Gauge, Requests, Trace, with_measured_bursts
from fleetops.times import stamp

MAX_KEPT = 3_000_000
SAMPLE = 200_000
# Logs are not rounded to 10 s or the like, but bursts do come that often.
RESOLUTIONS_S = (86400, 3600, 1800, 900, 600, 300, 60)
# A silence is an outage if this many requests were expected in it.
MISSED = 5000
# Two of the gauges are means over tokens, and not over requests.
WEIGHTS = {Gauge.ITL: "greatest(gaps, 1)", Gauge.CACHED_SHARE: "greatest(prompts, 1)"}
SETUP = """CREATE MACRO at_least_0(x) AS if(x < 0, 0, x);
    CREATE MACRO since(first, last) AS if(last - first BETWEEN 0 AND 1e7, round(last - first, 6), NULL);
    CREATE TABLE requests AS FROM (VALUES (0e0, 0e0, 0e0, 0e0, 0e0, 0e0, 0e0)) LIMIT 0;
    CREATE TABLE seconds (second BIGINT, requests BIGINT, fractions BOOLEAN, {})"""
# These fill in each time that follows from the others. Where there was no first token, load generators
# write 0, and gateways the end.
STATED = """SELECT *, prompt_tokens + {cached_apart} AS prompts,
    nullif(greatest(output_tokens, 1) - 1, 0) AS gaps,
    coalesce(latency, since({origin}, ended_at)) AS whole,
    coalesce(ttft, since({origin}, first_token_at)) AS first,
    if(first = 0 OR (first = whole AND gaps > 0), NULL, first) AS first_token,
    coalesce(queue_time, since({origin}, scheduled_at), at_least_0(whole - service_time),
        at_least_0(first_token - prefill_time), at_least_0(whole - prefill_time - decode_time)) AS wait
    FROM kept"""
IMPLIED = """SELECT *, coalesce(first_token + {wait_apart}, wait + prefill_time) AS to_first,
    coalesce(whole, wait + service_time, to_first + decode_time, to_first + itl * gaps) AS to_last,
    coalesce(service_time, at_least_0(to_last - wait), prefill_time + decode_time,
        if(to_last ISNULL, decode_time, NULL)) AS service,
    coalesce(itl, at_least_0(to_last - to_first) / gaps) AS between_tokens,
    coalesce(cached_share, 1 - at_least_0(1 - cached_tokens / nullif(prompts, 0))) AS share,
    round(({arrived}) * 1e6) / 1e6 AS arrived FROM ({stated})"""
REQUESTS = """SELECT arrived, prompts, output_tokens, coalesce(service, to_last), wait, to_first,
    round(share * prompts) FROM logged"""
DERIVED = {
    Gauge.QUEUE_TIME: "wait",
    Gauge.TTFT: "to_first",
    Gauge.LATENCY: "to_last",
    Gauge.SERVICE_TIME: "service",
    Gauge.ITL: "between_tokens",
    Gauge.CACHED_SHARE: "share",
    Gauge.PROMPT_TOKENS: "prompts",
}


class Log:
    def __init__(self, database: Database, queue_target_s: float) -> None:
        self.database, self.queue_target_s = database, queue_target_s
        self.total = 0
        self.gauges: set[Gauge] = set()
        # The first and the last time in each file.
        self.files: list[tuple[float, float]] = []
        sums = ", ".join(f"{each.name} DOUBLE, {each.name}_WEIGHT DOUBLE" for each in Gauge)
        database.rows(SETUP.format(sums))

    def add(self, layout: Layout) -> None:
        """Adds the rows of the view `kept`."""
        database, gauges, sums = self.database, self.define_requests(layout), ""
        for gauge, sql in gauges.items():
            # Sums of whole millionths are exact, in any order.
            sums += f", sum(round({sql} * {WEIGHTS.get(gauge, 1)} * 1e6)) AS {gauge.name}"
            sums += f", sum(if({sql} ISNULL, NULL, {WEIGHTS.get(gauge, 1)})) AS {gauge.name}_WEIGHT"
        before = database.value("SELECT count(*) FROM seconds")
        database.rows(f"""INSERT INTO seconds BY NAME SELECT floor(arrived) AS second, count(*) AS requests,
            bool_or(arrived != floor(arrived)) AS fractions {sums} FROM logged GROUP BY 1""")
        query = f"SELECT sum(requests), min(second), max(second) FROM seconds WHERE rowid >= {before}"
        [(count, first, last)] = database.rows(query)
        self.total, self.gauges = self.total + count, self.gauges | set(gauges)
        self.files.append((first, last))
        database.rows(f"INSERT INTO requests {self.sampled(REQUESTS)}")

    def sampled(self, query: str) -> str:
        """Keeps the rows with the lowest hashes, so that sampling each file first gives the same sample."""
        digest, low = "hash(#1, #2, #3, #4)", int(2**64 * 1.2 * SAMPLE / self.total)
        sample = f"FROM ({query}) WHERE {digest} < {low} ORDER BY {digest} LIMIT {SAMPLE}"
        return query if self.total <= MAX_KEPT else sample

    def define_requests(self, layout: Layout) -> dict[Gauge, str]:
        """Makes the view `logged`, and returns SQL for each of its gauges."""
        keys = {kind: key(column.alias) for column, kind in layout.kinds.items()}
        # Anthropic's usage counts the tokens that were read from the cache, or written to it, apart.
        apart = "cacheread" in keys.get(Detail.CACHED, "") and "input" in keys.get(Gauge.PROMPT_TOKENS, "")
        cached_apart = "coalesce(cached_tokens, 0) + coalesce(cache_written_tokens, 0)" if apart else "0"
        queued = layout.moments.get(Moment.QUEUED)
        is_monotonic = queued and queued.dated != layout.time.dated
        arrived = "least(moment, queued_at)" if queued and not is_monotonic else "moment"
        stated = STATED.format(cached_apart=cached_apart, origin="queued_at" if is_monotonic else arrived)
        # If first tokens come before the wait ends, they count from there. Clocks put a few out of order.
        query = f"SELECT avg((first_token >= wait - 1e-3)::INT) < 0.99 FROM ({stated})"
        wait_apart = "coalesce(wait, 0)" if Gauge.TTFT in keys and self.database.value(query) else "0"
        arrived += " - coalesce(to_last, service_time, 0)" if layout.time_ends else ""
        implied = IMPLIED.format(wait_apart=wait_apart, arrived=arrived, stated=stated)
        self.database.rows(f"CREATE OR REPLACE VIEW logged AS {implied}")
        gauges = {kind: DERIVED.get(kind, sql_name(kind)) for kind in keys if isinstance(kind, Gauge)}
        if layout.moments or keys.keys() - TOKENS - {Gauge.LATENCY}:
            late = f"coalesce((wait > {self.queue_target_s})::INT, late_share)"
            gauges |= DERIVED | {Gauge.LATE_SHARE: late}
        return gauges

    def step_s(self, first: float, finest_s: float) -> float:
        """Returns the interval to which the times were rounded, if they were, and else the finest step."""
        fits = ", ".join(f"bool_and((second - {first}) % {s} = 0 AND NOT fractions)" for s in RESOLUTIONS_S)
        [(seconds, *rounded)] = self.database.rows(f"SELECT count(DISTINCT second), {fits} FROM seconds")
        # Without requests that share a time, round times are only a sparse or a made-up log.
        return next(compress(RESOLUTIONS_S, rounded), finest_s) if self.total > seconds > 1 else finest_s

    def trace(self, dated: bool) -> Trace:
        first, last = np.min(self.files), np.max(self.files)
        finest_s = coarse_enough_s(last - first)
        start, step_s = first // finest_s * finest_s, self.step_s(first, finest_s)

        def by_step(value: str) -> Floats:
            query = f"SELECT (second - {start:.0f}) // {step_s:.0f}, {value} FROM seconds GROUP BY 1"
            at, known = self.database.arrays(query)
            values = np.full(int((last - start) // step_s) + 1, np.nan)
            values[at.astype(int)] = known
            return values

        counts = np.nan_to_num(by_step("sum(requests)"))
        means = ((of, by_step(f"sum({of.name}) / sum({of.name}_WEIGHT) / 1e6")) for of in sorted(self.gauges))
        gauges = {gauge: values for gauge, values in means if not np.isnan(values).all()}
        self.database.rows(f"CREATE TABLE ordered AS FROM ({self.sampled('FROM requests')}) ORDER BY ALL")
        # One at a time, which takes half the memory.
        columns = (self.database.arrays(f"SELECT round(#{at + 1}, 6) FROM ordered")[0] for at in range(7))
        times, prompts, outputs, service_s, *more = columns
        arrived_s, unknown = (times - start).round(6), np.broadcast_to(np.nan, len(times))
        requests, notes = Requests(arrived_s, prompts, outputs, service_s, unknown, *more), []
        if step_s > finest_s:
            notes.append(f"The log's times are only to the nearest {describe(step_s)}.")
        if self.total > MAX_KEPT:
            notes.append(f"Every request is counted, and their sizes come from a sample of {SAMPLE:,}.")
        complete = not notes
        if complete and step_s == 1 and not (arrived_s % 1).any() and counts.max() > 1 and is_steady(counts):
            spread_s = arrived_s + np.random.default_rng(0).random(len(times)).round(6) % 1
            requests = replace(requests, arrived_s=spread_s).pick(np.argsort(spread_s, kind="stable"))
            notes.append("The log's times are only to the second, so requests were spread over theirs.")
        trace = Trace(float(start), float(step_s), counts, dated, requests, complete, gauges, tuple(notes))
        return with_outages(trace if complete else with_measured_bursts(trace), self.files)


def with_outages(trace: Trace, files: Sequence[tuple[float, float]]) -> Trace:
    """Marks as gaps the silences that last four days, or a day between files, or cut into busy traffic."""
    counts, step_s = trace.counts, trace.step_s
    busy = np.flatnonzero(counts)
    edge, day = max(1, round(600 / step_s)), round(86400 / step_s)
    outages = []
    for at in np.flatnonzero((np.diff(busy) - 1) * step_s >= 3600):
        begin, end = busy[at] + 1, busy[at + 1]
        rate = min(counts[max(0, begin - edge) : begin].mean(), counts[end : end + edge].mean())
        expected = rate * (end - begin)
        middle = (begin + end) // 2
        usual = any(
            not counts[max(0, other - edge) : other + edge].any()
            for other in (middle + days * day for days in (-7, -1, 1, 7))
            if 0 <= other < len(counts) and not begin <= other < end
        )
        in_a_file = any(first <= trace.start + middle * step_s <= last for first, last in files)
        if end - begin >= (4 if in_a_file else 1) * day or (expected >= MISSED and not usual):
            outages.append((begin, end))
    if not outages:
        return trace
    for begin, end in outages:
        counts[begin:end] = np.nan
    length = describe(sum(end - begin for begin, end in outages) * step_s)
    since_s = outages[0][0] * step_s
    since = stamp(trace.start + since_s) if trace.dated else describe(since_s)
    note = f"Silence of {length}, first from {since}, was taken as missing data."
    return replace(trace, notes=(*trace.notes, note))
