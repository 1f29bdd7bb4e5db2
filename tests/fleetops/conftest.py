import pytest

from fleetops.access.grants import grant
from fleetops.access.users import add_user
from fleetops.fleets.catalogue import add_fleet
from fleetops.fleets.decisions import Proposal
from fleetops.record.log import open_record


@pytest.fixture
def admin(db, home, settings):
    """The admin of a new site, whose record has its first entry."""
    settings.HOME = home
    open_record()
    return add_user("admin", "admin's password", admin=True)


@pytest.fixture
def make_fleet(admin):
    def make(name):
        urls = [f"http://127.0.0.1:{port}/internal/v1" for port in (1, 2, 3)]
        return add_fleet(admin, name, Proposal(2, "To begin with."), urls=urls)

    return make


@pytest.fixture
def fleet(make_fleet):
    return make_fleet("chat")


@pytest.fixture
def make_user(admin):
    def make(name, scope=None, fleet=None, expires_at=None):
        user = add_user(name, "a long password")
        if scope:
            grant(admin, user, scope, fleet.id if fleet else "", expires_at)
        return user

    return make
