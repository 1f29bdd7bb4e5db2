from django.urls import re_path

from fleetops.fleets.models import NAME_PATTERN
from fleetops.record.models import Kind
from fleetops.thread import discovery, views, writing
from fleetops.thread.api import reading as api
from fleetops.thread.api import writing as api_writing
from fleetops.thread.api.endpoints import endpoint

ENTRY = r"entries/(?P<seq>[1-9][0-9]{0,14})"
FLEET = f"fleets/(?P<name>{NAME_PATTERN})"

urlpatterns = [
    re_path(r"^$", views.thread, name="thread"),
    re_path(rf"^{FLEET}/$", views.thread, name="fleet"),
    re_path(rf"^{ENTRY}/$", views.entry, name="entry"),
    re_path(r"^log/$", views.verify),
    re_path(r"^log/(?P<name>[\w.]+)$", views.file),
    re_path(r"^verify\.sh$", views.verify_script),
    re_path(r"^feed\.atom$", discovery.feed),
    re_path(rf"^{FLEET}/feed\.atom$", discovery.feed),
    re_path(r"^llms\.txt$", discovery.llms_txt),
    re_path(r"^robots\.txt$", discovery.robots_txt),
    re_path(r"^sitemap\.xml$", discovery.sitemap),
    re_path(r"^sitemap-(?P<part>[1-9][0-9]{0,9})\.xml$", discovery.sitemap),
    re_path(rf"^{FLEET}/decide/$", writing.decide, name="decide"),
    re_path(rf"^{FLEET}/advice/(?P<number>[0-9]{{1,15}})/$", writing.advice, name="advice"),
    re_path(rf"^{FLEET}/advice/(?P<number>[0-9]{{1,15}})/report/$", writing.report, name="report"),
    re_path(rf"^{FLEET}/lesson/$", writing.lesson, name="lesson"),
    re_path(rf"^{FLEET}/release/$", writing.release, name="release"),
    re_path(rf"^{ENTRY}/reply/$", writing.respond, {"kind": Kind.REPLY}, name="reply"),
    re_path(rf"^{ENTRY}/correct/$", writing.respond, {"kind": Kind.CORRECTION}, name="correct"),
    re_path(rf"^{ENTRY}/outcome/$", writing.respond, {"kind": Kind.OUTCOME}, name="outcome"),
    re_path(rf"^{ENTRY}/redact/$", writing.redact, name="redact"),
    re_path(r"^api/$", endpoint(api.index)),
    re_path(r"^api/entries/$", endpoint(api.entries, api_writing.note)),
    re_path(rf"^api/{ENTRY}/$", endpoint(api.entry)),
    re_path(r"^api/fleets/$", endpoint(api.fleets)),
    re_path(rf"^api/{FLEET}/$", endpoint(api.fleet)),
    re_path(rf"^api/{FLEET}/drafts/$", endpoint(post=api_writing.draft, post_status=200)),
    re_path(rf"^api/{FLEET}/decisions/$", endpoint(post=api_writing.decide)),
    re_path(r"^api/.+/$", endpoint(api.unknown, api.unknown)),
]
