from django import template

from fleetops.dashboards.charts import drawing

register = template.Library()


@register.filter
def seconds(value: float | str | None) -> str:
    return drawing.seconds(value) if isinstance(value, int | float) else drawing.GAP


@register.filter
def known(value: float | str | None, unit: str = "") -> str:
    """A dash where nothing was measured, which is not zero."""
    return f"{value:,.0f}{unit}" if isinstance(value, int | float) else drawing.GAP


@register.filter
def in_words(cause: str) -> str:
    return cause.replace("_", " ")
