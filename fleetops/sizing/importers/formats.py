"""Loads formats.toml, and recognizes a file's format by its fields."""

from collections.abc import Collection
from pathlib import Path

import msgspec

from fleetops.sizing.importers.names import fits


class Format(msgspec.Struct, forbid_unknown_fields=True):
    """An entry of formats.toml. Patterns match a whole name or cell, in any letter case."""

    name: str = ""
    # It is recognized by having all these fields, by a line whose groups are the fields, or by its header.
    fields: list[str] = []
    line: str = ""
    header: str = ""
    # SQL that turns each JSON document into records.
    records: str = ""
    # For each name that says what a column holds, the fields that hold it. Spaces separate them, best first.
    columns: dict[str, str] = {}
    # Rows are left out unless a field matches `only`, and if one matches `never`.
    only: dict[str, str] = {}
    never: dict[str, str] = {}
    # A request that matches is counted, but its tokens and times say nothing of the others'.
    failed: dict[str, str] = {}
    blank_is_zero: bool = False
    note: str = ""
    refusal: str = ""

    @property
    def names_its_fields(self) -> bool:
        """Whether the entry says what the fields hold. Grafana's columns, for one, go by their own names."""
        return bool(self.columns)

    def has_fields(self, names: Collection[str]) -> bool:
        return bool(self.fields) and all(
            any(is_field(name, field) for name in names) for field in self.fields
        )


ENTRIES = msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes(), type=dict[str, list[Format]])
WRAPPERS, FORMATS = ENTRIES["wrapper"], ENTRIES["format"]


def is_field(name: str, pattern: str) -> bool:
    """A dashboard may show "call_type" or "startTime" as words."""
    return any(fits(name.replace(" ", space), pattern) for space in (" ", "_", ""))


def format_with(fields: Collection[str]) -> Format | None:
    return next((each for each in FORMATS if each.has_fields(fields)), None)
