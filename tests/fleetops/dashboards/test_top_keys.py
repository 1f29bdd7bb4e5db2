import re
from contextlib import ExitStack, closing

import pytest

from fleetops.dashboards.top_keys import top_keys
from serving.protocol import routing_table
from serving.router.metrics import key_activity
from tests.support.dashboards import page_text
from tests.support.records import add_traffic
from tests.support.waiting import wait_for


@pytest.mark.slow
def test_a_flood_comes_first_before_any_of_its_requests_has_ended(
    dashboard, fleet, router, set_routing_table, redis, keys, send_heartbeats
):
    send_heartbeats()
    add_traffic(fleet, [keys["good"]], minutes=5)
    set_routing_table()
    with ExitStack() as waiting:

        def send(*labels):
            queued = routing_table.queued(redis, fleet.id) + len(labels)
            for label in labels:
                waiting.enter_context(closing(router.send_only(label)))
            wait_for(lambda: routing_table.queued(redis, fleet.id) == queued)

        send("good", *["other"] * 4)
        wait_for(lambda: key_activity.earlier_queues(redis))
        send(*["other"] * 20)
        for path in ("/dashboard/chat/", "/dashboard/chat/usage/"):
            panel = dashboard.get(path).text.split('id="top-keys"')[1].split("</section>")[0]
            found = re.findall(r'id="top-(\w+)".*?"Queued">(\d+)', panel, re.DOTALL)
            assert found == [(keys["other"], "24"), (keys["good"], "1")]
        assert re.search(r"The queue has grown from \d to 25 in", page_text(dashboard.get("/dashboard/")))


def test_with_no_queue_arrivals_decide_less_those_that_a_keys_limits_refuse(
    fleet, router, set_routing_table, stand_in, keys
):
    set_routing_table(stand_in())
    for label in ["limited"] * 6 + ["good"] * 2 + ["other"] * 3:
        router.post(label, max_tokens=1)
    router.stop()

    def ranked():
        return [(each.key.label, each.activity.arrived, each.activity.limited) for each in top_keys(fleet)]

    wait_for(lambda: ranked() == [("other", 3, 0), ("good", 2, 0), ("limited", 6, 5)])
