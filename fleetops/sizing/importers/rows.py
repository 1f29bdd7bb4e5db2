"""Parses a table's rows in one pass, into the view `kept`, and counts those that are left out."""

import math
from collections.abc import Sequence
from hashlib import sha256

import duckdb
from duckdb.func import SPECIAL

from fleetops.errors import Refusal
from fleetops.sizing.importers.csv_files import END
from fleetops.sizing.importers.database import TOO_WIDE, matches
from fleetops.sizing.importers.hints import KINDS, Hints, Kind
from fleetops.sizing.importers.layout import Layout
from fleetops.sizing.importers.names import TOTAL
from fleetops.sizing.importers.selection import Selection, text_sql
from fleetops.sizing.importers.table import BadCell, Column, Table
from fleetops.sizing.importers.times import Times
from fleetops.sizing.importers.values import Values, values_of

MAX_CELLS = 20_000_000


def sql_name(kind: Kind) -> str:
    return kind.replace("-", "_")


def parse_rows(table: Table, layout: Layout, selection: Selection, labels: list[Column], hints: Hints) -> int:
    """`kept` has `line`, `moment`, `labels`, and a log's kinds as columns or a series' list of `numbers`."""
    clocks = [layout.time, *layout.moments.values()]
    for times in clocks:
        times.settle(table)
    parsers: list[Times | Values] = [*clocks, *values_of(table, layout.kinds, hints)]
    # Series may have thousands of columns, and an expression for each would take minutes to plan.
    direct = [each.direct_sql() for each in (parsers if layout.is_log else clocks)]

    def parsed(at: int, skipped: str) -> str:
        parts = [part.sql for part in parsers[at].parts]
        return f"""CASE WHEN {skipped} THEN NULL WHEN direct_{at} BETWEEN 0 AND {parsers[at].most:e}
            THEN direct_{at} WHEN {parts[0]} != '' THEN parse({at}, [{", ".join(parts)}]) END"""

    own = {"labels": f"[{', '.join(f'lower({text_sql(each)})' for each in labels)}]" if labels else "0"}
    for at, name in enumerate(map(sql_name, [*layout.moments, *layout.kinds.values()][: len(direct) - 1]), 1):
        sql = parsed(at, f"moment ISNULL OR {selection.failed}")
        # A format may give tokens in parts, or several durations of which the longest is the whole.
        own[name] = (
            f"list_{'sum' if 'tokens' in name else 'max'}([{own[name]}, {sql}])" if name in own else sql
        )
    if not layout.is_log:
        number = f"if(moment NOTNULL AND cell != '', parse(n + {len(clocks) - 1}, [cell]), NULL)"
        own["numbers"] = f"[{number} FOR cell, n IN [{', '.join(each.sql for each in layout.kinds)}]]"
    no_time = f"concat('no time', chr(31), trim({layout.time.first.sql})[:70])"
    query = f"""SELECT if(moment ISNULL, coalesce(ruled_out, {no_time}), NULL) AS reason, moment,
        {", ".join(f"{sql} AS {name}" for name, sql in own.items())}
        FROM (SELECT *, {parsed(0, "ruled_out NOTNULL")} AS moment FROM (SELECT *,
        {selection.reason_sql()} AS ruled_out,
        {", ".join(f"{sql} AS direct_{n}" for n, sql in enumerate(direct))}
        FROM {table.source([*(each for each in table.columns if each.used_as), *labels])}))"""
    most = MAX_CELLS // max(4, len(layout.kinds))
    count = create_parsed(table, query if layout.is_log else f"{query} LIMIT {most + 2}", parsers)
    if count > most + 1 and not layout.is_log:
        raise Refusal(f"{table.file} is over the limit of {MAX_CELLS:,} cells in series. Use a longer step.")
    absent = "".join(f", NULL::DOUBLE AS {name}" for name in map(sql_name, KINDS.values()) if name not in own)
    kept = f"SELECT rowid AS line, * {absent} FROM parsed WHERE reason ISNULL"
    table.database.rows(f"CREATE OR REPLACE VIEW kept AS {kept}")
    if layout.time.repeated:
        separate_repeated_hours(table, layout)
    for label in [] if layout.is_log else [f"labels[{at + 1}]" for at in range(len(labels))]:
        table.database.rows(f"""UPDATE parsed SET reason = 'a total' || chr(31) || {label} WHERE reason ISNULL
            AND {matches(label, TOTAL)} AND EXISTS (FROM kept WHERE NOT {matches(label, f"|{TOTAL}")})""")
    return count - count_left_out(table, count)


def create_parsed(table: Table, query: str, parsers: Sequence[Times | Values]) -> int:
    """Runs the query with `parse` defined, and turns the first cell that it cannot read into a Refusal."""
    bad: list[BadCell] = []

    def parse(at: int, cells: list[str]) -> float | None:
        try:
            value = parsers[at].parse([cell or "" for cell in cells])
        except BadCell as error:
            bad.append(error)
            raise
        return None if math.isnan(value) else value

    table.database.connection.create_function("parse", parse, null_handling=SPECIAL, side_effects=True)
    try:
        count: int = table.database.value(f"CREATE OR REPLACE TABLE parsed AS {query}")
    except duckdb.Error:
        for column, cell, problem in (error.args for error in bad[:1]):
            raise table.refusal(
                column, f"sha256(cell) = '{sha256(cell.encode()).hexdigest()}'", problem
            ) from None
        raise
    table.database.connection.remove_function("parse")
    return count


def separate_repeated_hours(table: Table, layout: Layout) -> None:
    """Where clocks went back, only the order of the rows tells the two hours apart: the time turns back."""
    shift_s, quarters = max(layout.time.repeated.values()), list(layout.time.repeated)
    moments = ["moment", *map(sql_name, layout.moments)]
    repeats = {each: f"(floor({each} / 900) * 900 IN {quarters})" for each in moments}
    direction = table.database.value("SELECT if(corr(line, moment) < 0, -1, 1) FROM kept")
    window = (
        f"OVER (PARTITION BY labels, (moment - {min(quarters)})::INT // 86400 ORDER BY line * {direction})"
    )
    # A log's rows may be a little out of order.
    back = f"coalesce(moment - lag(moment) {window} <= {-shift_s / 2 if layout.is_log else 0}, false)::INT"
    shifts = ", ".join(f"{name} = {name} + {shift_s} * {test}::INT" for name, test in repeats.items())
    table.database.rows(f"""UPDATE parsed SET {shifts} WHERE rowid IN (SELECT line FROM
        (SELECT *, {back} AS back FROM kept WHERE {repeats["moment"]}) QUALIFY sum(back) {window} % 2)""")


def count_left_out(table: Table, count: int) -> int:
    found = table.database.rows("""SELECT split_part(reason, chr(31), 1) AS why, count(*), min(rowid),
        approx_top_k(nullif(split_part(reason, chr(31), 2), ''), 3) FROM parsed WHERE reason NOTNULL
        GROUP BY why ORDER BY why""")
    firsts = {reason: first for reason, _, first, _ in found}
    if table.separator and END not in firsts:
        raise Refusal(
            f"{table.file}, {table.place(max(0, count - 1))}: a quotation mark is never closed. Remove it."
        )
    if TOO_WIDE in firsts:
        raise Refusal(f"{table.file}, {table.place(firsts[TOO_WIDE])} {TOO_WIDE}")
    table.left_out = {reason: (rows, examples or []) for reason, rows, _, examples in found if reason != END}
    return sum(rows for _, rows, _, _ in found)
