"""Asks which rows are requests, if a table may mix several kinds: health checks, spans, or runs."""

import re

from fleetops.errors import Refusal
from fleetops.sizing.importers import names
from fleetops.sizing.importers.hints import Hints, TrafficKind
from fleetops.sizing.importers.layout import Layout
from fleetops.sizing.importers.selection import Selection
from fleetops.sizing.importers.table import Column, Table, listed

# The names of columns that say what kind of row it is, and of those that may.
KIND = "(?:http|request|call|span|run|event|row|log)?(?:method|type|kind)|(?:span|operation|event)(?:name)?"
MAY_BE_KIND = f"{names.PATH}|action|msg|message|name|stage|step|phase"
QUANTILE = "quantile|percentile"
# The series under these do not add up.
MEASURE = f"(?:metric|measure|statistic|stat)(?:name)?|{QUANTILE}"
RUN = "(?:trial|run|repeat|repetition|experiment)(?:id|number|index)?"
PROBE = re.compile(
    r"""(?:^|[ "=]|://[^/]+)(?:/[\w.]+){0,3}/(?:health\w*|ready\w*|readiness|livez?|liveness|ping|metrics)\b"""
    r"|^(?:healthz?|ping)$|kube-probe|health.?check",
    re.I,
)
CHOOSE = "Choose the inference requests with --series {}=VALUE, or give --means requests if every row is one."


def is_run(column: Column) -> bool:
    """Whether it may tell the runs of a benchmark apart: "trial", or the rate that was set."""
    return column.is_named(RUN) or names.kind_of(column.alias) is TrafficKind.RATE


def columns_to_check(table: Table, layout: Layout, selection: Selection, hints: Hints) -> list[Column]:
    used = {*selection.chosen, *layout.kinds, *layout.time.parts}
    others = [] if selection.is_complete else [each for each in table.columns if each not in used]
    found = [each for each in others if is_run(each) and layout.is_log and not layout.time.dated]
    for each in () if hints.rows_are_requests else (each for each in others if not each.is_numeric):
        if each.is_named(f"{KIND}|{MAY_BE_KIND}|{MEASURE}") or any(map(PROBE.search, set(each.filled))):
            found.append(each)
    return [*found, *(each for each in others if each.is_named(QUANTILE))][:20]


def check_rows(table: Table, layout: Layout, column: Column, label: str) -> None:
    """`label` is SQL for the column's value in the view `kept`."""
    query = f"SELECT {label}, count(*), min(moment), max(moment) FROM kept GROUP BY 1 ORDER BY 2 DESC, 1"
    values, counts, firsts, lasts = zip(*table.database.rows(f"{query} LIMIT 1000"), strict=True)
    if len(values) == 1 or all(names.fits(each, names.INFERENCE) for each in values):
        return
    found = ", ".join(f"{listed([value])} ({n:,})" for value, n in zip(values[:6], counts, strict=False))
    # A value that few rows share is a measurement, or a request's own text.
    shared = sum(counts) >= 5 * len(values)
    if column.is_named(names.PATH):
        # With no slash, it names a deployment.
        differ = any(each.startswith("/") for each in values)
    else:
        differ = column.is_named(KIND) or (shared and column.is_named(MAY_BE_KIND))
    if is_run(column):
        if shared and max(firsts) - min(firsts) < min(map(float.__sub__, lasts, firsts)) / 2:
            choose = f"Choose one, as in --series {column.name}={min(values)}."
            raise Refusal(f"{table.file} has several runs whose times all begin anew: {found}. {choose}")
    elif (differ and layout.is_log) or column.is_named(MEASURE) or any(map(PROBE.search, values)):
        choose = CHOOSE.format(column.name) if layout.is_log else f"Choose with --series {column.name}=VALUE."
        raise Refusal(f"{table.file} has rows of several kinds in {listed([column.name])}: {found}. {choose}")


def check_columns(table: Table, layout: Layout, selection: Selection, hints: Hints) -> None:
    traffic = [each.name for each, kind in layout.kinds.items() if isinstance(kind, TrafficKind)]
    if 0 < len(probes := list(filter(PROBE.search, traffic))) < len(traffic):
        raise Refusal(f"{table.file} has health checks: {listed(probes, 3)}. Choose with --series.")
    # A mesh's two sidecars each log a request.
    is_known = selection.is_complete and "path" not in table.format.columns
    is_settled = is_known or selection.chosen or hints.rows_are_requests
    for each in table.columns if layout.is_log and not is_settled else ():
        if each.is_named("x?(?:request|req|trace)id") and len(set(each.filled)) < 0.8 * len(each.filled):
            raise Refusal(f"{table.file} has several rows for each {each}. {CHOOSE.format('LABEL')}")
