from django.urls import path

from fleetops.access.models import Scope
from fleetops.access.url_rules import (
    RULE,
    admins,
    anyone,
    checked_by_its_view,
    on_any_fleet,
    on_every_fleet,
    route,
)
from fleetops.dashboards import admin
from fleetops.dashboards.views import fleets, health, lessons, metrics, nodes, operations, replicas, usage
from fleetops.fleets.models import NAME_PATTERN
from fleetops.fleets.url_rules import on_the_fleet

FLEET = f"dashboard/(?P<name>{NAME_PATTERN})"
REPLICA = f"{FLEET}/replicas/(?P<replica_id>[0-9a-f]{{1,16}})"
NODE = f"nodes/(?P<node>{NAME_PATTERN})"
CHART = "(?P<chart>[a-z-]{1,20})"
watchers, operators = on_the_fleet(Scope.METRICS), on_the_fleet(Scope.OPERATE)

urlpatterns = [
    route("dashboard/", on_any_fleet(Scope.METRICS), fleets.overview, "dashboard"),
    route(f"{FLEET}/", watchers, fleets.fleet, "fleet-dashboard"),
    route(f"{FLEET}/charts/", watchers, fleets.charts),
    route(rf"{FLEET}/{CHART}\.csv", watchers, fleets.chart_csv),
    route(f"{FLEET}/lesson/{CHART}/", lessons.watchers_who_write, lessons.of_the_fleet),
    route(f"{FLEET}/usage/lesson/{CHART}/", lessons.watchers_who_write, lessons.of_its_keys),
    route(f"{REPLICA}/lesson/{CHART}/", lessons.watchers_who_write, lessons.of_a_replica),
    route(f"{REPLICA}/", watchers, replicas.replica, "replica"),
    route(rf"{REPLICA}/{CHART}\.csv", watchers, replicas.chart_csv),
    route(f"{REPLICA}/(?P<action>drain|restart|eject|return)/", operators, operations.replica),
    route(f"{FLEET}/usage/", watchers, usage.usage, "fleet-usage"),
    route(rf"{FLEET}/usage/keys\.csv", watchers, usage.keys_csv),
    route(rf"{FLEET}/usage/{CHART}\.csv", watchers, usage.chart_csv),
    route(
        f"{FLEET}/keys/(?P<key_id>fo_[0-9a-f]{{10}})/(?P<action>throttle|pause|resume)/",
        operators,
        operations.key,
    ),
    route("usage/", on_any_fleet(Scope.METRICS), usage.usage, "usage"),
    route(r"usage/keys\.csv", on_any_fleet(Scope.METRICS), usage.keys_csv),
    route("nodes/", on_every_fleet(Scope.METRICS), nodes.nodes, "nodes"),
    route(f"{NODE}/", on_every_fleet(Scope.METRICS), nodes.node, "node"),
    route(f"{NODE}/(?P<action>drain|resume)/", on_every_fleet(Scope.OPERATE), operations.node),
    route("metrics", checked_by_its_view, metrics.metrics),
    path("admin/", admin.site.urls, {RULE: admins}),
    # The second is where tools that are made for vLLM or llama-server look.
    route("healthz?", anyone, health.healthz),
    route("readyz", anyone, health.readyz),
]
