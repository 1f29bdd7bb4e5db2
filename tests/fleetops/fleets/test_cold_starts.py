from fleetops.fleets.cold_starts import publish_first_cold_start
from fleetops.record import log


def test_the_figures_count_every_start_also_where_the_chart_cannot(fleet):
    for seconds in range(1, 72):
        fleet.replicas.create(state="ready", cold_start_s=seconds)
    publish_first_cold_start(fleet)
    body = log.head().content
    assert [figure["value"] for figure in body["figures"]] == [36, 71, 71, 0]
    assert body["charts"][0]["title"] == "The first 60 cold starts"
