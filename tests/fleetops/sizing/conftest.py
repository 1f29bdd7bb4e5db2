import pytest

from fleetops.fleets.catalogue import add_fleet
from fleetops.fleets.configuration import Choices
from fleetops.fleets.decisions import Proposal


@pytest.fixture
def make_observed(admin):
    def make(name="seen", replicas=2, **choices):
        return add_fleet(
            admin, name, Proposal(replicas, "As it runs."), observed=True, choices=Choices(**choices)
        )

    return make
