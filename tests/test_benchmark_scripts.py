"""Checks the benchmarks' scoring, and the programs that they keep in strings, which mypy does not read."""

import ast
from importlib import import_module

import pytest

from benchmarks import capacity
from benchmarks.router.clients.impatient import Call
from benchmarks.router.works import overload

PROGRAMS = {
    "add fleets": capacity.ADD_FLEETS.format(count=1, urls=[]),
    **{
        work: capacity.TIME_A_STEP.format(module=module, work=work)
        for module, work in capacity.TIMED.values()
    },
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_names_that_a_program_imports_exist(name):
    for node in ast.walk(ast.parse(PROGRAMS[name])):
        if isinstance(node, ast.ImportFrom):
            assert all(hasattr(import_module(node.module), each.name) for each in node.names)


def test_overload_finds_the_worst_window_and_the_last_call_that_was_not_normal():
    # Ten answers a second are its capacity. The overload ends at 105 s.
    calls = [Call(serial, serial / 10, 80, attempts=1, answered_s=serial / 10 + 2) for serial in range(1500)]
    for call in calls[500:530]:
        call.attempts, call.answered_s = 3, float("inf")
    calls[1120].attempts = 2
    calls[1170].answered_s += 2
    run = overload.Run("", overload.Case(), callers=None, reports=None, calls=calls)

    row, targets = overload.callers_results(run, overload.Load(capacity=800, high_s=90))

    assert [(each.measured, each.met) for each in targets] == [(70, False), (12, False)]
    assert (row["failed calls"], row["failed attempts"]) == (30, 91)
