"""Opens a text as a table: CSV below any titles, or a log whose lines have a known form."""

import csv
import re
from io import SEEK_END, StringIO
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fleetops.errors import Refusal
from fleetops.sizing.importers import names
from fleetops.sizing.importers.database import TOO_WIDE, Database, literal
from fleetops.sizing.importers.dates import parse_date
from fleetops.sizing.importers.formats import FORMATS, Format, format_with
from fleetops.sizing.importers.numbers import parts_of
from fleetops.sizing.importers.table import Table, listed

HEAD_LINES, LOG_LINES, LONGEST_LINE = 60, 500, 16 * 2**20
SEPARATORS = "\t;|,"
CELLS = re.compile(f"[{SEPARATORS}\n]")
QUOTED = re.compile(r'(?<![^\t;|,\n ])"(?:[^"]|"")*+"')
# DuckDB takes the rest of a file into a cell whose quote is never closed. This last line shows if it did.
END = "\x03"


class Header(NamedTuple):
    names_a_time: bool
    # None if the data has no header.
    row: int | None
    first_of_data: int
    line: str


def header_in(head: str) -> Header | None:
    """Finds the row that names the columns. Returns None if there are no data."""
    unquoted = QUOTED.sub(lambda cell: re.sub('[\t;|,\n"]', " ", cell[0]), head)
    lines = unquoted.split("\n", HEAD_LINES)[:HEAD_LINES]
    rows = [[cell.strip() for cell in CELLS.split(line, 200)[:200]] for line in lines]
    dated = [any(map(parse_date, row)) for row in rows]
    data = [at for at, row in enumerate(rows) if dated[at] or any(map(parts_of, row))]
    scores = {}
    for at, row in enumerate(rows[: max(data, default=0)]):
        is_known, filled = bool(format_of_header(row[0])), sum(map(bool, row))
        timed = is_known or any(map(names.moment_of, row))
        # A header may have numbers in it, such as a series for each HTTP status.
        if not dated[at] and (timed or (at not in data and filled >= min(2, len(rows[data[-1]])))):
            scores[at] = timed, is_known, filled, sum(bool(names.kind_of(cell[:200])) for cell in row)
    if not scores:
        return Header(False, None, data[0], lines[data[0]]) if data else None
    at = max(scores, key=scores.__getitem__)
    return Header(scores[at][0], at, next(row for row in data if row > at), lines[at])


def format_of_header(text: str) -> Format | None:
    return next((each for each in FORMATS if each.header and re.search(each.header, text, re.M)), None)


def read_csv(text: Path, width: int, options: str) -> str:
    columns = {f"c{at}": "VARCHAR" for at in range(width)}
    return f"""read_csv({literal(text)}, columns = {columns}, auto_detect = false, header = false,
        nullstr = chr(1), max_line_size = {LONGEST_LINE}, buffer_size = {LONGEST_LINE}, {options})"""


def log_table(database: Database, file: str, text: Path, head: str) -> Table | None:
    """Returns None unless lines have a known form. Those of another program may come between."""
    lines = [line[:8000] for line in head.split("\n", LOG_LINES)[:LOG_LINES]]
    counts = [sum(names.fits(line, each.line) for line in lines) if each.line else 0 for each in FORMATS]
    if not max(counts):
        return None
    format = next(each for each, count in zip(FORMATS, counts, strict=True) if count > 0.9 * max(counts))
    fields, pattern = list(re.compile(format.line).groupindex), re.sub(r"\?P<\w+>", "", format.line)
    cells = f"unnest(regexp_extract(c0, {literal(f'^{pattern}$')}, {[f'c{n}' for n in range(len(fields))]}))"
    whole = read_csv(text, 1, "delim = chr(2), quote = '', escape = '', strict_mode = false")
    query = f"(SELECT *, if(c0 = '', 'another format', NULL) AS stray FROM (SELECT {cells} FROM {whole}))"
    return Table(database, file, format, fields, lambda _: query, lambda row: f"line {row + 1}")


def csv_table(database: Database, file: str, text: Path, head: str) -> Table | None:
    if not (header := header_in(head)):
        if re.search(r"\w", head) and not any(map(names.moment_of, CELLS.split(head[:9999]))):
            raise Refusal(
                f"{file} is not a table of times and numbers: it begins {listed(head.split()[:1])}. Give "
                "JSON objects, or cells separated by commas, semicolons, tabs or bars."
            )
        return None
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    separator = sniffer.sniff(re.sub(f"[^{SEPARATORS}]", "", header.line) or ",", SEPARATORS).delimiter
    # A logged prompt can exceed the default limit.
    csv.field_size_limit(4 * LONGEST_LINE)
    reader = csv.reader(StringIO(head), delimiter=separator, skipinitialspace=True)
    top = list(islice(reader, header.first_of_data))
    skipped = head.split("\n", reader.line_num)[: reader.line_num]
    fields = column_names([[""] * len(next(reader, []))] if header.row is None else top[header.row :])
    with text.open("r+b") as saved:
        # DuckDB need not agree with Python on the quotes in titles.
        saved.write("\n".join(skipped).replace('"', " ").encode())
        saved.seek(0, SEEK_END)
        saved.write(f"\n{END}\n".encode())
    width, options = len(fields), f"delim = '{separator}', quote = '\"', escape = '\"', skip = {len(skipped)}"
    query = f"""(SELECT *, CASE WHEN c0 = '{END}' THEN c0 WHEN c1 ISNULL AND {width > 1} THEN 'only one cell'
        WHEN c{width} ISNULL THEN NULL WHEN starts_with(c0, '#') THEN 'a comment'
        WHEN trim(concat(c{width}, c{width + 1})) != '' THEN '{TOO_WIDE}' END AS stray
        FROM {read_csv(text, width + 2, f"{options}, null_padding = true, parallel = false")})"""

    def place(row: int) -> str:
        with text.open(encoding="utf-8", newline="") as opened:
            reader = csv.reader(opened, delimiter=separator, skipinitialspace=True)
            cells = "".join(next(islice(filter(None, islice(reader, len(skipped), None)), row, None), []))
            line_breaks = cells.removesuffix(f"{END}\n").count("\n")
            return f"line {reader.line_num - line_breaks}"

    format = format_with(fields) or format_of_header("\n".join(skipped))
    return Table(database, file, format or Format("a table"), fields, lambda _: query, place, separator)


def column_names(rows: list[list[str]]) -> list[str]:
    """Returns the names in the first row, with any units in the next, and makes them unique."""
    header, *below = [row for row in rows if row] or [[""]]
    units = dict(enumerate(cell.strip(" ()[]") for cell in next(filter(any, below), [])))
    found: dict[str, None] = {}
    for at, cell in enumerate(header):
        name, unit = cell.lstrip("# ").strip() or f"column {at + 1}", units.get(at, "")
        is_unit = unit.lower() in (*names.UNIT_WORDS, "utc") or names.rate_in(f"({unit})")
        name += f" ({unit})" if is_unit and not names.unit_s(name) else ""
        # Grafana gives series the same name when its legend leaves out a label.
        found[f"{name} {{{at + 1}}}" if name in found else name] = None
    return list(found)
