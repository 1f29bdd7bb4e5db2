from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAULT = "fault"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    status: Status
    text: str
    remedy: str = ""


Findings = Iterator[Finding]


def ok(text: str) -> Finding:
    return Finding(Status.OK, text)


def warning(text: str, remedy: str) -> Finding:
    return Finding(Status.WARNING, text, remedy)


def fault(text: str, remedy: str) -> Finding:
    return Finding(Status.FAULT, text, remedy)
