from collections.abc import Mapping

from django import template

from fleetops.dashboards import failure_causes
from fleetops.dashboards.charts import layout

register = template.Library()


@register.filter
def seconds(value: float | str | None) -> str:
    return layout.seconds(value) if isinstance(value, int | float) else layout.GAP


@register.filter
def known(value: float | str | None, unit: str = "") -> str:
    """A dash where nothing was measured, which is not zero."""
    return f"{value:,.0f}{unit}" if isinstance(value, int | float) else layout.GAP


@register.filter
def by_cause(counts: Mapping[str, int]) -> str:
    return failure_causes.listed(counts)
