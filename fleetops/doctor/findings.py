"""The result of one of `doctor`'s checks."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum


class Severity(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAULT = "fault"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class CheckResult:
    status: Severity
    text: str
    remedy: str = ""


Findings = Iterator[CheckResult]


def ok(text: str) -> CheckResult:
    return CheckResult(Severity.OK, text)


def warning(text: str, remedy: str) -> CheckResult:
    return CheckResult(Severity.WARNING, text, remedy)


def fault(text: str, remedy: str) -> CheckResult:
    return CheckResult(Severity.FAULT, text, remedy)
