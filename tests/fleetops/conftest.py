import pytest
from django.db import connection

from fleetops.access.grants import grant
from fleetops.access.users import add_user
from fleetops.fleets.configuration import FleetSettings
from fleetops.fleets.lifecycle import add_fleet
from fleetops.fleets.proposals import Proposal
from fleetops.record import triggers
from fleetops.record.log import open_record
from fleetops.record.signers import add_signer, public_key_in
from tests.support.ssh import make_key


@pytest.fixture
def admin(db, home, settings):
    """The admin of a new site, whose record has its first entry."""
    settings.HOME = home
    open_record()
    return add_user("admin", "admin's password", admin=True)


@pytest.fixture
def make_fleet(admin):
    def make(name, **choices):
        urls = [f"http://127.0.0.1:{port}/internal/v1" for port in (1, 2, 3)]
        settings = FleetSettings(**{"slots": 8} | choices)
        return add_fleet(admin, name, Proposal(2, "To begin with."), urls=urls, settings=settings)

    return make


@pytest.fixture
def committing(transactional_db):
    """For writes that other threads or processes must see. Emptying the tables needs the guards off."""
    yield
    with connection.cursor() as cursor:
        if connection.vendor == "sqlite":
            for event in triggers.SQLITE_EVENTS:
                cursor.execute(f"DROP TRIGGER {triggers.TABLE}_no_{event}")
        else:
            cursor.execute(f"DROP TRIGGER {triggers.TABLE}_append_only ON {triggers.TABLE}")


@pytest.fixture
def served(committing, live_server, settings):
    """The site's address, on a real socket."""
    settings.PUBLIC_URL = live_server.url
    return live_server.url


@pytest.fixture
def register_key(admin, tmp_path_factory):
    def register(user, *options, **more):
        key = make_key(tmp_path_factory.mktemp("keys"), *options, **more)
        add_signer(admin, user, public_key_in(key.path.with_suffix(".pub").read_text()))
        return key

    return register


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


@pytest.fixture
def make_observed(admin):
    def make(name="seen", replicas=2, **choices):
        settings = FleetSettings(**{"slots": 8} | choices)
        return add_fleet(admin, name, Proposal(replicas, "As it runs."), observed=True, settings=settings)

    return make
