"""What each release stored and documented. tests/released/README.md says how to add a release."""

import os
import re
from importlib.metadata import version
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "released"
RELEASES = sorted(each.parent for each in FOLDER.glob("*/site.fleetops"))
# Version 0.1.0 recorded everything that it offered. These are the lines that its documentation never showed.
UNDOCUMENTED = {
    ("0.1.0", "commands"): (
        r".* (-h|--no-trust-remote-code|--decimal [,.])",
        r"advise (--cycle|--fleet|--seed|--simulate) (VALUE|windows)",
        r"changepassword --database .*",
    ),
    ("0.1.0", "routes"): (
        r"/api/\.\+/",
        r"/sitemap-<part>\.xml",
        r"/(dashboard|nodes)/.*(<action>|/charts/|/lesson/).*",
        r"/.*\.csv",
    ),
    ("0.1.0", "json"): (
        # Of the commands' JSON, it named only these four fields.
        r"(?!/api/|status \.fleets\[\]\.(observation|ready|queued|in_flight)$).*",
        r"/api/ \.(entries|files|fleets|head\..*)",
        r"/api/fleets/.*\.scheduled",
    ),
}


def assert_still_offered(part, offered):
    """Fails if a line that some release documented is no longer offered. New lines are fine."""
    offered, name = set(offered), f"surface/{part}.txt"
    if os.environ.get("FLEETOPS_TEST_NOTE_SURFACE"):
        (file := FOLDER / version("fleetops") / name).parent.mkdir(exist_ok=True)
        file.write_text("".join(f"{line}\n" for line in sorted(offered)))
    documented = [
        line
        for release in RELEASES
        for line in (release / name).read_text().splitlines()
        if not any(re.fullmatch(pattern, line) for pattern in UNDOCUMENTED.get((release.name, part), ()))
    ]
    assert documented
    assert without_parameter_names(documented) - without_parameter_names(offered) == set()


def without_parameter_names(lines):
    """The name of a route's parameter is not part of its URL."""
    return {re.sub(r"<\w+>", "<>", line) for line in lines}


def fields_of(document, path=""):
    if isinstance(document, dict):
        for name, value in document.items():
            yield f"{path}.{name}"
            yield from fields_of(value, f"{path}.{name}")
    elif isinstance(document, list):
        for value in document:
            yield from fields_of(value, f"{path}[]")
