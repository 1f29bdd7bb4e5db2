import shutil

import pytest

from tests.fleetops.conftest import committing  # noqa: F401
from tests.support.commands import run


@pytest.fixture
def export(release, tmp_path):
    shutil.unpack_archive(release / "export.tar.gz", tmp_path / "released", filter="data")
    return tmp_path / "released"


@pytest.fixture
def restored(release, export, committing, home, settings):  # noqa: F811
    """Restores the release's site into the test database."""
    settings.HOME = home
    run(f"restore {release}/site.fleetops --catch-up {export}")
