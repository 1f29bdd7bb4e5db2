"""Who may open a URL. Each declares a rule, and one that declares none is refused to everybody.

A rule is given the request and the parts of its path, and raises Denied or Http404.
"""

from collections.abc import Callable
from typing import Any

from django.http import HttpRequest
from django.http.response import HttpResponseBase
from django.urls import URLPattern, re_path

from fleetops.access.permissions import ADMINISTER, author_of, require, require_everywhere

Rule = Callable[..., object]
# Among a URL's arguments, from which the gate takes it.
RULE = "rule"


def route(
    pattern: str,
    rule: Rule,
    view: Callable[..., HttpResponseBase],
    name: str | None = None,
    /,
    **arguments: Any,
) -> URLPattern:
    return re_path(rf"^{pattern}\Z", view, {RULE: rule, **arguments}, name=name)


def anyone(request: HttpRequest, **path: object) -> None:
    """The view shows a reader only what the record lets them read. What it writes checks its author."""


def checked_by_its_view(request: HttpRequest, **path: object) -> None:
    """For programs. They are known by a key or by a signature, and are refused in their own format."""


def logged_in(request: HttpRequest, **path: object) -> None:
    author_of(request.user)


def admins(request: HttpRequest, **path: object) -> None:
    require(request.user, ADMINISTER)


def on_any_fleet(scope: str) -> Rule:
    return lambda request, **path: require(request.user, scope)


def on_every_fleet(scope: str) -> Rule:
    return lambda request, **path: require_everywhere(request.user, scope)
