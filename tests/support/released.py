"""What each release stored and offered. tests/released/README.md says how one is added."""

import os
from importlib.metadata import version
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "released"
RELEASES = sorted(each.parent for each in FOLDER.glob("*/site.fleetops"))


def assert_still_offered(part, offered):
    """A later version may add lines, and may take none away."""
    offered, name = set(offered), f"surface/{part}.txt"
    if os.environ.get("FLEETOPS_TEST_NOTE_SURFACE"):
        (file := FOLDER / version("fleetops") / name).parent.mkdir(exist_ok=True)
        file.write_text("".join(f"{line}\n" for line in sorted(offered)))
    promised = {line for each in FOLDER.glob(f"*/{name}") for line in each.read_text().splitlines()}
    assert promised
    assert promised - offered == set()


def fields_of(document, path=""):
    if isinstance(document, dict):
        for name, value in document.items():
            yield f"{path}.{name}"
            yield from fields_of(value, f"{path}.{name}")
    elif isinstance(document, list):
        for value in document:
            yield from fields_of(value, f"{path}[]")
