"""Asks which rows are requests, if a table may mix several kinds: health checks, spans, or runs."""

from fleetops.errors import Refusal
from fleetops.sizing.importers import names
from fleetops.sizing.importers.hints import TrafficKind
from fleetops.sizing.importers.layout import Layout
from fleetops.sizing.importers.table import Column, Table, listed

KIND = "(?:http|request|call|span|event|row|log)?(?:method|type|kind)|(?:span|operation|event)(?:name)?"
RUN = "(?:trial|run|repeat|repetition|experiment)(?:id|number|index)?"
PROBE = r"(?:.*/)?(?:health\w*|ready\w*|readiness|live\w*|ping|metrics)\b.*|kube-probe.*|.*healthcheck.*"
CHOOSE = "Choose the inference requests with --series {}=VALUE, or give --means requests if every row is one."


def is_run(column: Column) -> bool:
    """Whether it may tell the runs of a benchmark apart: "trial", or the rate that was set."""
    return column.is_named(RUN) or names.kind_of(column.alias) is TrafficKind.RATE


def columns_to_check(table: Table, layout: Layout, *, rows_are_requests: bool) -> list[Column]:
    unused = [each for each in table.columns if not table.format.columns and each.used_as in ("", "a label")]
    is_trace = any(each.is_named("(?:parent|trace|span|parentspan)id") for each in unused)
    named = f"{names.PATH}|{KIND}|action|msg|message" + ("|name" if is_trace else "")
    found = [each for each in unused if is_run(each) and layout.is_log and not layout.time.dated]
    for each in () if rows_are_requests else (each for each in unused if not each.is_numeric):
        if each.is_named(named) or any(is_probe(cell) for cell in set(each.filled) if " " not in cell):
            found.append(each)
    return found[:20]


def is_probe(text: str) -> bool:
    return "/" in text and names.fits(text, PROBE)


def check_rows(table: Table, layout: Layout, column: Column, label: str) -> None:
    """`label` is SQL for the column's value in the view `kept`."""
    query = f"SELECT {label}, count(*), min(moment), max(moment) FROM kept GROUP BY 1 ORDER BY 2 DESC, 1"
    values, counts, firsts, lasts = zip(*table.database.rows(f"{query} LIMIT 1000"), strict=True)
    if len(values) == 1 or all(names.fits(each, names.INFERENCE) for each in values):
        return
    found = ", ".join(f"{listed([value])} ({n:,})" for value, n in zip(values[:6], counts, strict=False))
    # A value that few rows share is a measurement, or a request's own text.
    shared = sum(counts) >= 5 * len(values) or not (is_run(column) or column.is_named("request|msg|message"))
    if is_run(column):
        if shared and max(firsts) - min(firsts) < min(map(float.__sub__, lasts, firsts)) / 2:
            choose = f"Choose one, as in --series {column.name}={min(values)}."
            raise Refusal(f"{table.file} has several runs whose times all begin anew: {found}. {choose}")
    elif (shared and layout.is_log) or any(names.fits(each, PROBE) for each in values):
        choose = CHOOSE.format(column.name) if layout.is_log else f"Choose with --series {column.name}=VALUE."
        raise Refusal(f"{table.file} has rows of several kinds in {listed([column.name])}: {found}. {choose}")


def check_columns(table: Table, layout: Layout, *, rows_chosen: bool) -> None:
    traffic = [each.name for each, kind in layout.kinds.items() if isinstance(kind, TrafficKind)]
    if 0 < len(probes := list(filter(is_probe, traffic))) < len(traffic):
        raise Refusal(f"{table.file} has health checks: {listed(probes, 3)}. Choose with --series.")
    for each in table.columns if layout.is_log and not (rows_chosen or table.format.columns) else ():
        if each.is_named("x?(?:request|req|trace)id") and len(set(each.filled)) < 0.8 * len(each.filled):
            raise Refusal(f"{table.file} has several rows for each {each}. {CHOOSE.format('LABEL')}")
