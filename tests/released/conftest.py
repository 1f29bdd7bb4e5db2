import json

import pytest

from tests.fleetops.conftest import committing  # noqa: F401
from tests.support.commands import run


@pytest.fixture
def restored(release, committing, home, settings):  # noqa: F811
    """The release's site, in the tests' own database."""
    settings.HOME = home
    return json.loads(run(f"restore {release}/site.fleetops --catch-up {release}/export --json"))
