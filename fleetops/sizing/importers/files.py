"""Reads traffic files and adds them together."""

import filecmp
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fleetops.durations import describe
from fleetops.errors import Refusal
from fleetops.sizing.importers import row_kinds
from fleetops.sizing.importers.csv_files import csv_table, header_in, log_table
from fleetops.sizing.importers.database import Database
from fleetops.sizing.importers.hints import Hints
from fleetops.sizing.importers.json_files import is_json, json_table
from fleetops.sizing.importers.layout import layout_of
from fleetops.sizing.importers.merging import Levels, merged
from fleetops.sizing.importers.request_log import Log
from fleetops.sizing.importers.rows import parse_rows
from fleetops.sizing.importers.selection import OTHER_POSTS, Selection
from fleetops.sizing.importers.series import Series
from fleetops.sizing.importers.summary import left_out, note_uses, summary
from fleetops.sizing.importers.table import Table, listed
from fleetops.sizing.importers.times import Times
from fleetops.sizing.importers.unpack import texts_of
from fleetops.sizing.traffic.trace import Trace

MAX_DAYS = 400


def read_traffic(paths: Sequence[Path], hints: Hints = Hints()) -> Trace:  # noqa: B008
    """Returns the traffic of all the files, added together. Its notes begin with what was read."""
    distinct = without_copies(paths)
    with TemporaryDirectory(prefix="fleetops-") as folder, (database := Database(Path(folder))).connection:
        reader = TrafficReader(database, hints, alone=len(distinct) == 1)
        if len(distinct) < len(paths):
            reader.notes.append("A file that was given twice counts once.")
        for path in distinct:
            with database.reading(path.name):
                if not ((table := open_table(database, path, hints.sheet)) and reader.add(table)):
                    others = left_out([table], ", and ") if table else ""
                    reader.notes.append(f"{path.name} has no rows to read{others}.")
        with database.reading("The traffic"):
            return reader.trace()


def without_copies(paths: Sequence[Path]) -> list[Path]:
    by_size: dict[int, list[Path]] = {}
    for path in paths:
        if os.access(path, os.F_OK) and not path.is_file():
            raise Refusal(f"{path} is a folder or a pipe. Name the files themselves.")
        if not os.access(path, os.R_OK):
            raise Refusal(f"There is no file {path} that you may read.")
        alike = by_size.setdefault(path.stat().st_size, [])
        if not any(filecmp.cmp(path, other, shallow=False) for other in alike):
            alike.append(path)
    return [path for path in dict.fromkeys(paths) if path in by_size[path.stat().st_size]]


def open_table(database: Database, path: Path, sheet: str | None) -> Table | None:
    texts = texts_of(path, database.folder / "file")
    heads = {}
    for name, text in texts.items():
        with text.open(encoding="utf-8", newline="") as opened:
            heads[name] = opened.read(2**21 // len(texts))
    if "" in texts:
        whole = database, path.name, texts[""], heads[""]
        return json_table(*whole) if is_json(heads[""]) else log_table(*whole) or csv_table(*whole)
    headers = {name: header for name, head in heads.items() if (header := header_in(head))}
    likely = [name for name in headers if headers[name].names_a_time] or list(headers or texts)
    if len(chosen := [name for name in texts if name.lower() == sheet.lower()] if sheet else likely) != 1:
        raise Refusal(f"{path.name} has the sheets {listed(chosen or list(texts), 12)}. Give --sheet NAME.")
    file = f"{path.name}, sheet {listed(chosen)}" if len(texts) > 1 else path.name
    return csv_table(database, file, texts[chosen[0]], heads[chosen[0]])


class TrafficReader:
    def __init__(self, database: Database, hints: Hints, *, alone: bool) -> None:
        self.database, self.hints, self.alone = database, hints, alone
        self.log, self.series = Log(database, hints.queue_target_s), list[Levels]()
        self.tables, self.notes, self.unused = list[Table](), list[str](), list(hints.means)
        # From when to when each file of series has traffic.
        self.ranges: list[tuple[float, float]] = []
        # The first file with dates, and the first without.
        self.dated: dict[bool, str] = {}
        self.first, self.last = np.inf, -np.inf

    def add(self, table: Table) -> bool:
        """Returns whether the table had any rows to read."""
        hints = self.hints
        if table.format.refusal and not hints.rows_are_requests:
            raise Refusal(f"{table.file} {table.format.refusal}")
        selection = Selection(table, hints)
        table.take_sample(f"{selection.reason_sql()} ISNULL")
        layout = layout_of(table, hints, selection.patterns, alone=self.alone)
        note_uses(table, layout)
        checked = row_kinds.columns_to_check(table, layout, selection, hints)
        texts = [each for each in table.columns if each.filled and not (each.used_as or each.is_numeric)]
        labels = list(dict.fromkeys([*layout.labels, *checked, *([] if layout.is_log else texts[:50])]))
        kept = parse_rows(table, layout, selection, labels, hints)
        if kept < table.left_out.get(OTHER_POSTS, [0])[0]:
            known = f"{kept:,} known inference requests{left_out([table], ', and ')}"
            raise Refusal(f"{table.file} has {known}. Choose the requests with --series path=PATH.")
        if not kept:
            return False
        self.check_span(table, layout.time)
        for column in checked:
            row_kinds.check_rows(table, layout, column, f"labels[{labels.index(column) + 1}]")
        row_kinds.check_columns(table, layout, selection, hints)
        if layout.is_log:
            self.log.add(layout)
        else:
            self.series += (series := Series(table, layout, hints).levels())
            if traffic := [(each.begins[0], each.ends[-1]) for each in series if not each.gauge]:
                self.ranges.append((np.min(traffic), np.max(traffic)))
        self.unused = [means for means in self.unused if means not in layout.given]
        self.tables.append(table)
        # There may be thousands of files.
        for column in table.columns:
            column.set_sample(())
        return True

    def check_span(self, table: Table, time: Times) -> None:
        """Refuses a stray time before it costs memory."""
        self.dated.setdefault(time.dated, table.file)
        if len(self.dated) > 1:
            raise Refusal(f"{self.dated[True]} has dates and {self.dated[False]} has none. Read them apart.")
        [(first, last, mean)] = self.database.rows("SELECT min(moment), max(moment), avg(moment) FROM kept")
        usual = mean if self.first == np.inf else self.first
        self.first, self.last = min(self.first, first), max(self.last, last)
        if self.last - self.first > MAX_DAYS * 86400 or abs(first) > 7e9:
            furthest = f"line = (SELECT arg_max(line, abs(moment - {usual:e})) FROM kept)"
            problem = f"extends the traffic over the limit of {MAX_DAYS} days. Remove it, or see --time-unit."
            raise table.refusal(time.first, furthest, problem)

    def trace(self) -> Trace:
        if not self.tables:
            raise Refusal(" ".join([*self.notes[:3], "Give a file that has some, and check any --series."]))
        for column, kind in self.unused:
            cause = f"there is no column {listed([column])}" if column else "it is unclear which column"
            names = listed(self.tables[0].names, 12)
            raise Refusal(f"--means {kind} fits nothing: {cause}. Write COLUMN={kind}, with one of {names}.")
        dated = True in self.dated
        trace = merged(self.log.trace(dated) if self.log.total else None, self.series, dated)
        # Two exports of one series would count twice where they overlap.
        firsts, lasts = np.array(sorted([*self.ranges, *self.log.files])).reshape(-1, 2).T
        overlap_s = np.maximum(np.minimum(lasts[1:], np.maximum.accumulate(lasts)[:-1]) - firsts[1:], 0).sum()
        notes = [*summary(self.tables, trace), *self.notes, *trace.notes]
        if overlap_s >= 1:
            notes.append(f"The files overlap by {describe(overlap_s)}, where their traffic was added up.")
        if 0 < trace.known_s < trace.span_s and not trace.notes:
            notes.append(f"Gaps, where traffic is unknown, come to {describe(trace.span_s - trace.known_s)}.")
        return replace(trace, start=trace.start * dated, notes=tuple(notes))
