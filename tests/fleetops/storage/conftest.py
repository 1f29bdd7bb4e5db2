import pytest

from tests.support.commands import database_url


@pytest.fixture
def source(committing, admin, home, settings):
    """The environment with which another process finds the site in the test database."""
    home.secret_key.write_text(settings.SECRET_KEY)
    home.secret_key.chmod(0o600)
    return {"FLEETOPS_HOME": str(home.path), "DATABASE_URL": database_url()}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "site.fleetops"
