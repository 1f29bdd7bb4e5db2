"""The fuzz targets with no fuzzer: on their seeds, seeded changes of those, and past findings."""

import random

import pytest

from benchmarks.fuzzing.importers import PROFILE, benchmark, matrix
from benchmarks.fuzzing.targets import TARGETS

SCRAPED = matrix({"le": "0.5"})
DEEP = b'{"choices":[{"delta":%s"x"%s}]}' % (b'{"a":' * 600, b"}" * 600)
FINDINGS = {
    "a chunk that is nested absurdly": ("stream", DEEP),
    "a bucket's bound that is no number": ("scrapes", matrix({"le": "high"})),
    "a sample that overflows when added": ("scrapes", SCRAPED.replace(b'"9"', b'"1e308"')),
    "an answer that is nested absurdly": ("scrapes", b'{"a":' * 2000),
    "a time that overflows when rounded": ("table", b"t,requests\n1,1\n1e308,1\n"),
    "half a character for a time": ("records", SCRAPED.replace(b"1000", rb'"\ud83d"')),
    "half a character for a figure": ("profile", PROFILE.replace(b"500", rb'"\ud83d"')),
    "half a character in an assumption": ("profile", PROFILE.replace(b"So.", rb"\ud83d")),
    "a benchmark whose prompts are absurd": ("profile", benchmark(8).replace(b"100000", b"1e14")),
    "a duration that rounds to nothing": ("flag", b"0.0000001s"),
    "a time that a duration would overflow": ("flag", b"9999-03-01T10:00Z,607d"),
}
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_is_read_or_refused_and_never_crashes(name):
    target, chance = TARGETS[name], random.Random(0)
    for seed in target.seeds:
        target.check(seed)
        for _ in range(20):
            target.check(target.mutated(target.mutated(seed, chance), chance))


@pytest.mark.parametrize("finding", FINDINGS)
def test_what_once_crashed_a_parser_is_read_or_refused(finding):
    name, data = FINDINGS[finding]
    TARGETS[name].check(data)
