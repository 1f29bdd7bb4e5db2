from collections.abc import Mapping
from datetime import datetime
from typing import Any

from django import template
from django.utils.safestring import SafeString
from django.utils.text import capfirst

from fleetops import durations
from fleetops.thread import charts, markup, summaries
from fleetops.thread.pages.current_decision import UpcomingSize
from fleetops.thread.pages.links import Links
from serving.system.units import describe_bytes

register = template.Library()
for name in (
    "headline",
    "summary",
    "kind_name",
    "author",
    "count",
    "replicas",
    "replica",
    "quantity",
    "period",
    "expectation",
    "cycle_name",
    "as_applied",
    "status",
    "finding",
    "reason",
):
    register.filter(name, getattr(summaries, name))
register.filter("time_axis", charts.time_axis)
register.filter("number", summaries.number)
register.filter("clip", markup.clip)
register.filter("describe_bytes", describe_bytes)


@register.filter
def moment(stated: str) -> datetime:
    return datetime.fromisoformat(stated)


@register.filter
def verdict(stated: str) -> str:
    return summaries.VERDICTS[stated]


@register.filter
def change(coming: UpcomingSize) -> str:
    size = summaries.replicas(coming.size) if coming.size else "a withheld size"
    times = {"from": coming.begins, "until": coming.ends}
    said = f"back to {size}" if coming.resumes else size
    return capfirst(said + summaries.period(times))


def _links(context: template.Context) -> Links:
    # Error pages, and the login page, are rendered without any.
    return context.get("links") or Links()


@register.simple_tag(takes_context=True)
def href(context: template.Context, to: str, *arguments: object) -> str:
    return str(getattr(_links(context), to)(*arguments))


@register.simple_tag(takes_context=True)
def markdown(context: template.Context, text: str) -> SafeString:
    return markup.to_html(text, _links(context).entry)


@register.inclusion_tag("thread/chart.html")
def chart(stated: Mapping[str, Any]) -> dict[str, Any]:
    return {"chart": stated, "drawing": charts.draw(stated)}


@register.filter
def span(seconds: float) -> str:
    return durations.describe(seconds, exact=True)
