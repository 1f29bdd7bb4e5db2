"""Reads JSON. Lines or an array of records are streamed, and a Prometheus response is read whole."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any

import msgspec

from fleetops.errors import Refusal
from fleetops.sizing.importers import names
from fleetops.sizing.importers.rows import BLOCK, Rows, check_size

LARGEST_VALUE = 32 * BLOCK
# What may lie between records: an array's punctuation, comments, and a code fence.
BETWEEN = re.compile(r"(?:[\s,\[\]]+|(?://|#|```)[^\n]*\n|```\Z)*+")
Record = dict[str, Any]


def is_json(head: str) -> bool:
    return bool(re.match(r'\{\s*(?:["}]|//)', head[skip(head, 0) :][:1000]))


def skip(text: str, at: int) -> int:
    return found.end() if (found := BETWEEN.match(text, at)) else at


def json_rows(file: str, blocks: Iterable[str]) -> Iterator[Rows]:
    alone = True
    for records, lines in records_in(file, blocks):
        if not records:
            continue
        alone = alone and len(records) == 1
        if "metric" in records[0] and "values" in records[0]:
            yield matrix_rows(file, records, "")
        elif first := document_rows(file, records[0], alone):
            yield first
            yield from filter(None, (document_rows(file, record, alone) for record in records[1:]))
        else:
            yield as_rows(file, records, lines)
        alone = False


def records_in(file: str, blocks: Iterable[str]) -> Iterator[tuple[list[Record], Sequence[int]]]:
    one_a_line, decoder = msgspec.json.Decoder(Record), json.JSONDecoder(strict=False)
    text, line, wanted = "", 1, 0
    for block in chain(blocks, [None]):
        text += block or ""
        if block is not None and len(text) < wanted:
            continue
        cut = text.rfind("\n") + 1
        with suppress(msgspec.DecodeError, RecursionError):
            records = one_a_line.decode_lines(text[:cut])
            if 1 < len(records) == text.count("\n") and block is not None:
                yield records, range(line, line + len(records))
                text, line, wanted = text[cut:], line + len(records), 0
                continue
        records, lines, done = [], [], 0
        while (at := skip(text, done)) < len(text):
            try:
                record, end = decoder.raw_decode(text, at)
                if not isinstance(record, dict):
                    raise json.JSONDecodeError("Expecting an object", text, at)
            except (ValueError, RecursionError) as error:
                wrong = getattr(error, "pos", at)
                # Where a block ends inside a record, nothing but its last line can be wrong.
                if block is not None and "\n" not in text[wrong:]:
                    break
                where = f"{file}, line {line + text.count(chr(10), done, wrong)}"
                cause = getattr(error, "msg", "too deep or too long").removesuffix(" at")
                raise Refusal(
                    f"{where} is not valid JSON ({cause}). Correct it, or remove the record."
                ) from None
            if end - at > LARGEST_VALUE:
                break
            records.append(record)
            lines.append(line + text.count("\n", done, at))
            line, done = line + text.count("\n", done, end), end
        yield records, lines
        text = text[done:]
        if len(text) > LARGEST_VALUE:
            raise Refusal(
                f"{file}, line {line}: a JSON value is unfinished, or over the limit of 32 MiB. "
                "Export a shorter range, or one record to a line."
            )
        # Doubling keeps a large document from being parsed again for every block.
        wanted = min(2 * len(text), LARGEST_VALUE + 1)


def as_rows(file: str, records: list[Record], lines: Sequence[int], place: str = "line") -> Rows:
    paths = {".".join(path): path for path in paths_in(records)}
    check_size(file, paths, len(records))

    @cache
    def column(name: str) -> list[str]:
        first, *deeper = paths.get(name, (name,))
        values = [record.get(first) for record in records]
        for part in deeper:
            values = [value.get(part) if isinstance(value, dict) else None for value in values]
        return ["" if value is None else str(value) for value in values]

    return Rows(file, sorted(paths) or [""], column, lines, place=place)


def paths_in(records: list[Record], depth: int = 3) -> Iterator[tuple[str, ...]]:
    by_name: defaultdict[str, list[Any]] = defaultdict(list)
    for record in records:
        for name, value in record.items():
            by_name[name].append(value)
    for name, values in by_name.items():
        example = next((value for value in values if value is not None), None)
        if isinstance(example, dict) and depth:
            inner = [value for value in values if isinstance(value, dict)]
            yield from ((name, *path) for path in paths_in(inner, depth - 1))
        elif not isinstance(example, list | dict):
            yield (name,)


def document_rows(file: str, document: Record, alone: bool) -> Rows | None:
    """Returns the rows that a document wraps, or None if the document is itself one record."""
    if {"request_throughput", "completed"} <= document.keys():
        raise Refusal(
            f"{file} is a `vllm bench serve` result ({document['completed']} requests), which measures a "
            "replica's speed and is not traffic. Give it to --profile."
        )
    if document.get("status") == "error" and "errorType" in document:
        raise Refusal(
            f"{file} holds an error from Prometheus: {str(document.get('error'))[:200]!r}. Query again."
        )
    data = document["data"] if isinstance(document.get("data"), dict) else document
    if "resultType" in data:
        return matrix_rows(file, data.get("result"), str(document.get("query") or ""))
    # A logged request may have a list in it, such as its "events".
    if not alone and any(names.time_rank(name) is not None for name in document):
        return None
    for name in ("data", "records", "requests", "rows", "results", "items", "logs", "events"):
        inner = document.get(name)
        if isinstance(inner, list) and inner and all(isinstance(each, dict) for each in inner):
            return as_rows(file, inner, range(1, len(inner) + 1), "record")
    return None


class Labelled(msgspec.Struct):
    values: list[tuple[float, str | float | None]]
    metric: dict[str, str] = {}


def matrix_rows(file: str, result: object, query: str) -> Rows:
    """Turns a Prometheus range result into rows, with a column for each series."""
    try:
        matrix = msgspec.convert(result, list[Labelled], strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Refusal(f"{file} is not a Prometheus range ({error}). Save an answer of query_range.") from None
    series = {}
    for each in matrix:
        name = each.metric.pop("__name__", query)
        labels = ", ".join(f"{label}={value}" for label, value in sorted(each.metric.items()))
        series[f"{name}{{{labels}}}"] = each.values
    times = sorted({at for values in series.values() for at, _ in values})
    if not times:
        raise Refusal(f"{file} is a Prometheus answer with no series in it. Check the query and its range.")
    check_size(file, series, len(times))

    def column(name: str) -> list[str]:
        if name == "time":
            return list(map(str, times))
        known = dict(series.get(name, ()))
        return [str(known.get(at, "")) for at in times]

    return Rows(file, ["time", *sorted(series)], column, range(1, len(times) + 1), place="point")
