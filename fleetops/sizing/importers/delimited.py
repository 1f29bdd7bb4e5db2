"""Reads CSV and similar files: finds the separator and the header, and then streams the rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, chain, islice
from operator import itemgetter

from fleetops.errors import Refusal
from fleetops.sizing.importers import names
from fleetops.sizing.importers.dates import is_date
from fleetops.sizing.importers.numbers import parts_of
from fleetops.sizing.importers.rows import BLOCK, Rows, check_size, short

SEPARATORS = ",;\t|"
HEAD_LINES = 60
LONGEST_LINE = 16 * BLOCK
# A comment, or the last line of a database client.
COMMENT = re.compile(r"#|\d+ rows?\b")


@dataclass(frozen=True)
class Header:
    separator: str
    names: list[str]
    # The lines before the data.
    skip: int
    # How well this separator explains the file.
    fit: tuple[int, int] = (0, 0)


class Lines:
    """Splits blocks of text into lines, and counts the blocks so that rows can be batched by size."""

    def __init__(self, file: str, blocks: Iterable[str]) -> None:
        self.file, self.blocks, self.blocks_read = file, blocks, 0
        self.unfinished = False

    def in_blocks(self) -> Iterator[list[str]]:
        rest = ""
        for block in self.blocks:
            *lines, rest = (rest + block).split("\n")
            if max(map(len, [*lines[:1], rest])) > LONGEST_LINE:
                raise Refusal(f"{self.file} has a line of over 16 MiB. Check that it is CSV or JSON.")
            self.blocks_read += 1
            yield [f"{line.rstrip(' ')}\n" for line in lines]
        self.unfinished = bool(rest)
        yield [rest.rstrip(" ")] if rest else []


def delimited_rows(file: str, blocks: Iterable[str]) -> Iterator[Rows]:
    source = Lines(file, blocks)
    lines = chain.from_iterable(source.in_blocks())
    head = list(islice(lines, HEAD_LINES))
    # A logged prompt can exceed the default limit.
    csv.field_size_limit(LONGEST_LINE)
    header = max((header_in(head, separator) for separator in SEPARATORS), key=lambda found: found.fit)
    if not header.names:
        require_no_rows(file, head)
        return
    data = chain(head[header.skip :], lines)
    reader = csv.reader(data, delimiter=header.separator, skipinitialspace=True, strict=True)
    while True:
        batch: list[list[str]] = []
        line, until = header.skip + reader.line_num + 1, source.blocks_read + 1
        try:
            for row in reader:
                batch.append(row)
                if source.blocks_read >= until:
                    break
        except csv.Error:
            at = line + sum(map(height, batch))
            raise Refusal(
                f"{file}, line {at}: a quotation mark is out of place. Close it, or remove it."
            ) from None
        if not batch:
            return
        if source.unfinished and len(batch[-1]) == 1 < len(header.names) and re.match(r"\d", batch[-1][0]):
            # The log was copied while it was being written. A truncated time would parse as a wrong one.
            batch[-1].clear()
        numbers: range | list[int] = range(line, header.skip + reader.line_num + 1)
        if len(numbers) != len(batch):
            numbers = list(accumulate(map(height, batch[:-1]), initial=line))
        yield as_rows(file, header, batch, numbers)


def require_no_rows(file: str, head: list[str]) -> None:
    """Accepts a header with no rows, and refuses a file that is not a table at all."""
    written = [
        (number, line.strip())
        for number, line in enumerate(head, 1)
        if re.search(r"\w", line) and not COMMENT.match(line.lstrip("("))
    ]
    if written and all(names.time_rank(cell) is None for cell in re.split(f"[{SEPARATORS}]", written[-1][1])):
        number, line = written[0]
        raise Refusal(
            f"{file} is not a table of times and numbers: line {number} is {short(line)!r}. Give JSON "
            "objects, or cells separated by commas, semicolons, tabs or bars."
        )


def height(row: list[str]) -> int:
    return 1 + sum(cell.count("\n") for cell in row)


def as_rows(file: str, header: Header, batch: list[list[str]], lines: range | list[int]) -> Rows:
    check_size(file, header.names, len(batch))
    width = len(header.names)
    if set(map(len, batch)) != {width}:
        for row, line in zip(batch, lines, strict=True):
            if row and COMMENT.match(row[0]):
                row.clear()
            if "".join(row[width:]).strip():
                raise Refusal(
                    f"{file}, line {line} has {len(row)} cells, and the header has {width}. "
                    f"Put quotes around any cell that contains {header.separator!r}."
                )
            row += [""] * (width - len(row))
    column = cache(lambda name: list(map(itemgetter(header.names.index(name)), batch)))
    return Rows(file, header.names, column, lines, header.separator)


def is_value(cell: str) -> bool:
    return is_date(cell) or bool(parts_of(cell))


def header_in(head: list[str], separator: str) -> Header:
    table = [
        [
            cell.strip()
            for cell in next(csv.reader([line.strip("\n")], delimiter=separator, skipinitialspace=True))
        ]
        for line in head
    ]
    data = [at for at, row in enumerate(table) if any(map(is_value, row))]
    if not data:
        return Header(separator, [], 0)
    widths = Counter(len(table[at]) for at in data)
    width = max(widths, key=lambda each: (widths[each], each))
    least = min(sum(map(bool, table[at])) for at in data if len(table[at]) == width)

    def score(at: int) -> tuple[int, int, int]:
        row = table[at]
        timed = any(names.time_rank(cell) is not None for cell in row)
        return timed, sum(map(bool, row)), sum(names.kind_of(cell) is not None for cell in row)

    # A header may have numbers in it, such as a series for each HTTP status.
    candidates = [
        at
        for at, row in enumerate(table[: data[-1]])
        if len(row) >= least
        and any(row)
        and (at not in data or (score(at)[0] and not any(map(is_date, row))))
    ]
    if not candidates:
        first = next(at for at in data if len(table[at]) == width)
        return Header(separator, [f"column {n + 1}" for n in range(width)], first, (0, width))
    at = max(candidates, key=score)
    skip = next(line for line in data if line > at)
    found = [re.sub(r"^[#\s]+", "", cell) for cell in table[at]]
    below = next((row for row in table[at + 1 : skip] if any(row)), [])
    if len(below) == len(found):
        found = [with_unit(name, unit) for name, unit in zip(found, below, strict=True)]
    found = [name or f"column {n + 1}" for n, name in enumerate(found)]
    # Grafana gives series the same name when its legend leaves out a label.
    firsts: dict[str, int] = {}
    found = [
        name if firsts.setdefault(name, n) == n else f"{name} {{{n + 1}}}" for n, name in enumerate(found)
    ]
    return Header(separator, found, skip, (score(at)[0], min(width, len(found))))


def with_unit(name: str, unit: str) -> str:
    unit = unit.strip("()[]")
    is_unit = unit.casefold() in names.UNIT_WORDS or names.rate_in(unit) or unit.casefold() == "utc"
    return f"{name} ({unit})" if is_unit and not names.unit_s(name) else name
