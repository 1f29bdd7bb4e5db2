from fleetops.access.models import Scope
from serving.router import rotation


def test_the_dashboard_shows_live_figures_of_the_readers_fleets_alone(
    client, fleet, make_fleet, make_user, redis
):
    make_fleet("secret-fleet")
    replica = fleet.replicas.create(state="ejected", reason="It said <no>.")
    redis.hset(rotation.COUNTS, mapping={f"held {replica.id}": 2, f"queued {fleet.id}": 1})
    client.force_login(make_user("maria", Scope.METRICS, fleet))
    page = client.get("/dashboard/")
    for shown in (replica.id, "It said &lt;no&gt;.", "<dt>In flight</dt><dd>2<", "<dt>Queue</dt><dd>1<"):
        assert shown in page.text
    assert "secret-fleet" not in page.text
    assert "no-store" in page["Cache-Control"]
    fragment = client.get("/dashboard/", headers={"HX-Request": "true"}).text
    assert (replica.id in fragment, "<html" in fragment) == (True, False)


def test_without_redis_the_site_is_alive_but_not_ready_and_the_dashboard_says_why(client, admin, fleet):
    client.force_login(admin)
    assert "Redis does not answer." in client.get("/dashboard/").text
    statuses = [client.get(path).status_code for path in ("/", "/healthz", "/health", "/readyz")]
    assert statuses == [200, 200, 200, 503]
