"""The commands' `--help`."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fleetops.cli.main import USAGE
from tests.support.commands import command_names, parsers

COMMANDS = command_names()


def test_every_command_is_listed_and_has_an_example_that_it_would_accept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    whole = dict(parsers())
    for name, parser in whole.items():
        heading, *examples = parser.format_help().rpartition("\n\n")[2].splitlines()
        assert (name, heading, bool(examples)) == (name, "example:", True)
        for _, command, *words in map(shlex.split, examples):
            for file in (word for word in words if re.fullmatch(r"[\w~./-]+\.(pub|csv|md|json|txt)", word)):
                if (path := Path(file).expanduser().absolute()).is_relative_to(tmp_path):
                    path.parent.mkdir(exist_ok=True)
                    path.write_text("text")
            whole[command].parse_args(list(map(os.path.expanduser, words)))
    listed = {
        name for line in USAGE.splitlines() if line[:2] == "  " for name in re.findall(r"\w+", line[:18])
    }
    assert listed == set(COMMANDS)


@pytest.mark.slow
def test_no_help_imports_torch_or_makes_a_home(tmp_path):
    code = f"""if True:
        import contextlib, sys
        from fleetops.cli.main import main
        for name in {COMMANDS}:
            sys.argv[1:] = [name, "--help"]
            with contextlib.suppress(SystemExit):
                main()
        sys.exit(bool({{"torch", "transformers"}} & set(sys.modules)))"""
    environment = os.environ | {"FLEETOPS_HOME": str(tmp_path / "home")}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("example:"), list(tmp_path.iterdir())) == (
        0,
        len(COMMANDS),
        [],
    )
