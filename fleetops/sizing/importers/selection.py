"""Leaves out the rows that are not inference requests, by --series and by a known format's rules."""

import re

from fleetops.sizing.importers import names
from fleetops.sizing.importers.database import literal, matches
from fleetops.sizing.importers.hints import Hints
from fleetops.sizing.importers.table import Column, Table

OTHER_POSTS, NO_INFERENCE = "a POST to an unknown path", "no inference request"
STATUS, METHOD = "(?:http|response)?status(?:code)?", "(?:http|request)?method"
# One whose caller left, with 499 or 0, did occupy a replica.
TURNED_AWAY, FAILED = "3..|40[1345]", "4[0-8].|5.."


def text_sql(column: Column) -> str:
    """Of a request line or a URL, only the path tells requests apart."""
    path = rf"regexp_extract({column.sql}, '^(?:[A-Z]+ )?(?:\w+://[^/]*)?(.*?)(?: HTTP/|\?|$)', 1)"
    path = f"if(starts_with({column.sql}, '/'), split_part({column.sql}, '?', 1), {path})"
    return f"coalesce(trim(left({path if column.is_named(names.PATH) else column.sql}, 200)), '')"


class Selection:
    def __init__(self, table: Table, hints: Hints) -> None:
        self.table, self.cases = table, ""
        wanted: dict[str, list[str]] = {}
        for selector in hints.series:
            label, equals, value = re.sub(r"[\"']", "", selector).lower().partition("=")
            wanted.setdefault(label, []).extend([re.escape(value).replace(r"\*", ".*")] if equals else [])
        # A label that names a column chooses rows. Any other chooses the columns that have it in their names.
        self.patterns: list[str] = []
        for label, values in wanted.items():
            either, text = "|".join(values), re.escape(label)
            if values and (columns := table.named(label)):
                cell = text_sql(columns[0])
                self.add(columns[0], f"NOT {matches(cell, either)}", "no match for --series", cell)
            else:
                self.patterns.append(f"(?:^|[{{, ]){text}=(?:{either})(?:$|[}},])" if values else text)
        self.chosen = [each for each in table.columns if each.used_as]
        failures = {each: fits for name, fits in table.format.failed.items() for each in table.matching(name)}
        status = next((each for each in table.columns if each.is_named(STATUS)), None)
        failures = ({status: FAILED} if status else {}) | failures
        self.add_rules(table.format.only, "NOT")
        self.add_rules(table.format.never, "")
        # Whether the format's rules leave only inference requests.
        self.is_complete = table.format.names_its_fields
        if "path" in table.format.columns:
            self.is_complete = self.add_http_rules(status if status not in self.chosen else None)
        for column in failures:
            column.used_as = column.used_as or "the outcome"
        self.failed = " OR ".join(matches(each.sql, value) for each, value in failures.items()) or "false"

    def add(self, column: Column, condition: str, reason: str, example: str) -> None:
        column.used_as = "the kind of row"
        self.cases += f" WHEN {condition} THEN concat('{reason}', chr(31), {example})"

    def add_rules(self, patterns: dict[str, str], negation: str) -> None:
        for field, pattern in patterns.items():
            for each in set(self.table.matching(field)) - set(self.chosen):
                example = f"{literal(each.name)}, '=', {text_sql(each)}"
                self.add(each, f"{negation} {matches(each.sql, pattern)}", NO_INFERENCE, example)

    def add_http_rules(self, status: Column | None) -> bool:
        """Returns whether the log has paths."""
        columns = sorted(self.table.columns, key=lambda each: each.alias == each.name)
        path, method = (
            next((each for each in columns if each.is_named(name)), None) for name in (names.PATH, METHOD)
        )
        turned_away = matches(status.sql, TURNED_AWAY) if status else "false"
        line, route = (path.sql, text_sql(path)) if path else ("''", "''")
        verb = method.sql if method else f"regexp_extract({line}, '^([A-Z]+) ', 1)"
        example, other = f"trim(concat({verb}, ' ', {route}))", f"NOT {matches(route, names.INFERENCE)}"
        # A path that the user chose may be called with GET.
        is_chosen = path in self.chosen or method in self.chosen
        if column := method or path:
            wrong = matches(verb, "OPTIONS|HEAD") if is_chosen else f"NOT {matches(verb, 'POST|')}"
            self.add(column, wrong, NO_INFERENCE, example)
        if path and path not in self.chosen:
            self.add(path, f"{other} AND ({turned_away} OR {matches(verb, '')})", NO_INFERENCE, example)
            self.add(path, other, OTHER_POSTS, example)
        if status:
            self.add(status, turned_away, "a redirect or a refusal of access", status.sql)
        return bool(path)

    def reason_sql(self) -> str:
        """Returns SQL for why a row is left out and, after a unit separator, an example."""
        return f"CASE WHEN stray NOTNULL THEN stray {self.cases} END"
