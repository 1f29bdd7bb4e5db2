"""Opens JSON as a table, with a column for each key. Documents that wrap their records are unwrapped."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from fleetops.sizing.importers import names
from fleetops.sizing.importers.database import Database, literal
from fleetops.sizing.importers.formats import FORMATS, WRAPPERS, Format, format_with
from fleetops.sizing.importers.table import MAX_COLUMNS, Column, Table, listed

LARGEST_VALUE, DEPTH = 64 * 2**20, 4
BEGINNING = re.compile(r'(?:(?://|```).*\n)*+\s*+(?:[\s\[]*+\{\s*["}]|\[\s*\])')
BY_TIME = """SELECT json_merge_patch(json_group_object(series, value), json_object('time', time)) AS json
    FROM (SELECT DISTINCT ON (time, series) * FROM ({}) WHERE value NOTNULL) GROUP BY time ORDER BY time"""


def is_json_lines(head: str) -> bool:
    """A program's log may have other lines between its records."""
    lines = [line for line in head.split("\n", 60)[:60] if line.strip()]
    return 2 * sum(line.startswith('{"') and line.endswith("}") for line in lines) >= len(lines) > 1


def is_json(head: str) -> bool:
    return is_json_lines(head) or bool(BEGINNING.match(head))


def json_table(database: Database, file: str, text: Path, head: str) -> Table | None:
    read = f"read_json_objects({literal(text)}, maximum_object_size = {LARGEST_VALUE}, format = "
    strict = documents = f"{read}'unstructured')"
    if re.match(r"\s*\[\s*[]{]", head):
        # Pages of an API may follow each other, each as an array. A long array must be read in parts.
        pages = f"(SELECT unnest(json->'$[*]') AS json FROM {strict})"
        strict = documents = pages if re.search(r"^\[", head[1:].strip(), re.M) else f"{read}'array')"
    elif is_json_lines(head):
        documents = f"{read}'newline_delimited', ignore_errors = true)"
    # A document of many numbers takes twenty times its size.
    database.limit_memory(650)
    format, paths = Format("JSON records"), paths_in(database, documents)
    notes = []
    for at, wrapper in enumerate(WRAPPERS):
        inner = list_of_records(database, documents, paths) if "LIST" in wrapper.records else None
        if inner or wrapper.has_fields(paths):
            query = BY_TIME.format(wrapper.records) if wrapper.name else wrapper.records
            if inner:
                query = query.replace("LIST", literal(paths[inner]))
                notes.append(f"Its records are those in {listed([inner])}.")
            database.rows(f"CREATE OR REPLACE TABLE step_{at} AS WITH documents AS (FROM {strict}) {query}")
            documents = strict = f"step_{at}"
            format = next((each for each in (*FORMATS, wrapper) if each.name == wrapper.name != ""), format)
            paths = paths_in(database, documents)

    def source(wanted: Sequence[Column]) -> str:
        cells = "".join(f", cells[{at}] AS {each.sql}" for at, each in enumerate(dict.fromkeys(wanted), 1))
        pointers = ", ".join(literal(paths[each.name]) for each in dict.fromkeys(wanted))
        return f"""(SELECT if(cells ISNULL, 'no valid JSON', NULL) AS stray {cells}
            FROM (SELECT json_extract_string(json, [{pointers}]) AS cells FROM {documents}))"""

    if not (fields := sorted(name for name in paths if paths[name])):
        return None
    format = format_with(fields) or format
    return Table(database, file, format, fields, source, lambda row: f"record {row + 1}", notes=notes)


def list_of_records(database: Database, documents: str, paths: dict[str, str]) -> str | None:
    """Returns the first list whose items have times, unless each document is a record with its own events."""
    has_time = any(names.moment_of(name) for name in paths if paths[name])
    if has_time and database.rows(f"SELECT 1 FROM {documents} LIMIT 1 OFFSET 1"):
        return None
    items = (name.partition("[].") for name in paths)
    return next((name for name, _, key in items if paths.get(name) and names.moment_of(key)), None)


def paths_in(database: Database, documents: str) -> dict[str, str]:
    """Returns each key's JSON pointer, by its dotted name. One in a list, "NAME[].KEY", has none."""

    def walk(value: object, path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
        if isinstance(value, dict) and value and len(path) < DEPTH:
            for name, inner in value.items():
                yield from walk(inner, (*path, name))
        elif path:
            yield ".".join(path), "".join("/" + name.replace("~", "~0").replace("/", "~1") for name in path)
            for item in value if isinstance(value, list) else ():
                yield from ((f"{'.'.join(path)}[].{name}", "") for name, _ in walk(item, ()))

    paths: dict[str, str] = {}
    result = database.connection.execute(f"SELECT DISTINCT json_structure(json) FROM {documents}")
    while len(paths) <= 2 * MAX_COLUMNS and (row := result.fetchone()):
        paths.update(islice(walk(json.loads(row[0] or "0"), ()), 2 * MAX_COLUMNS + 1))
    return paths
