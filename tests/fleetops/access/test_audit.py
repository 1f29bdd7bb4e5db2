import json

from fleetops.access.keys import create_key, limit_key
from fleetops.fleets.lifecycle import remove_fleet
from tests.support.commands import run


def found(words):
    return [each["text"].split()[0] for each in json.loads(run(f"audit {words} --json"))["events"]]


def test_the_search_matches_a_fleet_by_name_also_once_it_is_removed(
    client, admin, fleet, make_fleet, make_user
):
    make_user("maria", "decide", fleet)
    make_user("ivan", "decide", make_fleet("other"))
    limit_key(admin, create_key(admin, admin, ["infer"], fleet.id), {"max_concurrent": 2})
    assert (found("chat"), found("Chat maria"), found("chat ivan")) == (
        ["Changed", "Created", "Granted"],
        ["Granted"],
        [],
    )
    remove_fleet(admin, fleet, "Done.")
    client.force_login(admin)
    page = client.get("/audit/?q=chat").text
    assert ("Granted decide to maria" in page, "ivan" in page) == (True, False)
