"""Access rules for URLs. Every URL declares one; a URL without a rule is refused to everybody.

A rule is called with the request and the URL's arguments, and raises Denied or Http404.
"""

from collections.abc import Callable
from typing import Any

from django.http import HttpRequest
from django.http.response import HttpResponseBase
from django.urls import URLPattern, re_path

from fleetops.access.permissions import ADMINISTER, author_of, require, require_everywhere

Rule = Callable[..., object]
# The URL argument that carries the rule. UrlRuleMiddleware removes it before the view runs.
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
    """A public URL. Its view shows only what the reader may read, and checks the author of any write."""


def checked_by_its_view(request: HttpRequest, **path: object) -> None:
    """An API URL. Its view checks a key or a signature, and reports errors in the API's format."""


def logged_in(request: HttpRequest, **path: object) -> None:
    author_of(request.user)


def admins(request: HttpRequest, **path: object) -> None:
    require(request.user, ADMINISTER)


def on_any_fleet(scope: str) -> Rule:
    return lambda request, **path: require(request.user, scope)


def on_every_fleet(scope: str) -> Rule:
    return lambda request, **path: require_everywhere(request.user, scope)
