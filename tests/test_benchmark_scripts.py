"""Some benchmarks keep programs in strings, which neither ruff nor mypy reads."""

import ast
from importlib import import_module

import pytest

from benchmarks import capacity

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
