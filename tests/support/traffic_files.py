"""Small traffic files, and a comparison of what they are read as."""

from dataclasses import astuple
from datetime import UTC, datetime, timedelta

from numpy.testing import assert_allclose, assert_array_equal

START = datetime(2025, 3, 14, 13, tzinfo=UTC)


def table(header, *columns, step_s=60, after_s=0, separator=","):
    """The first column is the time. None is an empty cell."""
    lines = [header]
    for row, cells in enumerate(zip(*columns, strict=True)):
        at = START + timedelta(seconds=after_s + row * step_s)
        lines.append(separator.join([at.isoformat(), *("" if cell is None else str(cell) for cell in cells)]))
    return "\n".join(lines) + "\n"


def log_at(seconds):
    return "timestamp,prompt_tokens\n" + "".join(f"{START.timestamp() + at:.3f},100\n" for at in seconds)


def assert_same(trace, other):
    for name in ("start", "step_s", "dated", "complete"):
        assert getattr(trace, name) == getattr(other, name)
    assert_array_equal(trace.counts, other.counts)
    assert_allclose(astuple(trace.requests), astuple(other.requests), atol=1e-6)
    assert trace.gauges.keys() == other.gauges.keys()
    for gauge, values in trace.gauges.items():
        assert_allclose(values, other.gauges[gauge], atol=1e-6)
