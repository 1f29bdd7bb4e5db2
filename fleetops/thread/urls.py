from fleetops.access.models import Scope
from fleetops.access.rules import admins, anyone, checked_by_its_view, route
from fleetops.fleets.gates import on_the_fleet
from fleetops.fleets.models import NAME_PATTERN
from fleetops.record.models import Kind
from fleetops.thread import discovery, views, writing
from fleetops.thread.api import reading as api
from fleetops.thread.api import writing as api_writing
from fleetops.thread.api.endpoints import endpoint

ENTRY = r"entries/(?P<seq>[1-9][0-9]{0,14})"
FLEET = f"fleets/(?P<name>{NAME_PATTERN})"
ADVICE = rf"{FLEET}/advice/(?P<number>[0-9]{{1,15}})"
deciders, responders = on_the_fleet(Scope.DECIDE), writing.may_respond

urlpatterns = [
    route("", anyone, views.thread, "thread"),
    route(f"{FLEET}/", anyone, views.thread, "fleet"),
    route(f"{ENTRY}/", anyone, views.entry, "entry"),
    route("log/", anyone, views.verify),
    route(r"log/(?P<name>[\w.]+)", anyone, views.file),
    route(r"verify\.sh", anyone, views.verify_script),
    route(r"feed\.atom", anyone, discovery.feed),
    route(rf"{FLEET}/feed\.atom", anyone, discovery.feed),
    route(r"llms\.txt", anyone, discovery.llms_txt),
    route(r"robots\.txt", anyone, discovery.robots_txt),
    route(r"sitemap\.xml", anyone, discovery.sitemap),
    route(r"sitemap-(?P<part>[1-9][0-9]{0,9})\.xml", anyone, discovery.sitemap),
    route(f"{FLEET}/decide/", deciders, writing.decide, "decide"),
    route(f"{FLEET}/cancel/(?P<seq>[1-9][0-9]{{0,14}})/", deciders, writing.cancel, "cancel"),
    route(f"{ADVICE}/", deciders, writing.advice, "advice"),
    route(f"{ADVICE}/report/", on_the_fleet(Scope.METRICS), writing.report, "report"),
    route(f"{FLEET}/lesson/", writing.may_write_lesson, writing.lesson, "lesson"),
    route(f"{FLEET}/release/", deciders, writing.release, "release"),
    route(f"{ENTRY}/reply/", responders, writing.respond, "reply", kind=Kind.REPLY),
    route(f"{ENTRY}/correct/", responders, writing.respond, "correct", kind=Kind.CORRECTION),
    route(f"{ENTRY}/outcome/", responders, writing.respond, "outcome", kind=Kind.OUTCOME),
    route(f"{ENTRY}/redact/", admins, writing.redact, "redact"),
    route("api/", anyone, endpoint(api.index)),
    route("api/entries/", anyone, endpoint(api.entries, api_writing.note)),
    route(f"api/{ENTRY}/", anyone, endpoint(api.entry)),
    route("api/fleets/", anyone, endpoint(api.fleets)),
    route(f"api/{FLEET}/", anyone, endpoint(api.fleet)),
    route(f"api/{FLEET}/drafts/", checked_by_its_view, endpoint(post=api_writing.draft, post_status=200)),
    route(f"api/{FLEET}/decisions/", checked_by_its_view, endpoint(post=api_writing.decide)),
    route("api/.+/", anyone, endpoint(api.unknown, api.unknown)),
]
