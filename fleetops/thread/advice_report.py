"""Renders sizing advice as a self-contained HTML file."""

import re
import shlex
from typing import Any

from django.conf import settings
from django.template.loader import render_to_string

from fleetops.sizing.advice import messages
from fleetops.sizing.advice.results import Advice, Option, Plan
from fleetops.thread.charts import UNDATED_AXIS


def report(advice: Advice, title: str) -> str:
    context = plans_context(advice) | {
        "title": title,
        "style": stylesheet(),
        "method": messages.method(advice),
        "charts": _charts(advice),
        "command": shlex.join(["fleetops", *messages.decide_line(advice)]),
    }
    return render_to_string("thread/report.html", context)


def stylesheet() -> str:
    return (settings.ASSETS / "static" / "style.css").read_text("utf-8")


def plans_context(advice: Advice) -> dict[str, Any]:
    """The context of thread/plans.html. It reveals no traffic volume."""
    return {
        "advice": advice,
        "sentence": messages.sentence(advice),
        "caution": messages.caution(advice),
        "window": messages.window(advice),
        "headings": messages.headings(advice),
        "rows": [_row(advice, each) for each in advice.options],
    }


def _row(advice: Advice, option: Option) -> tuple[Option, str, list[tuple[str, list[str]]]]:
    """A row of the table. Each cell has its heading, which phones show, and phrases that must not wrap."""
    name, *cells = messages.cells(option)
    phrases = [re.split("(?<=,) ", each) for each in cells]
    return option, name, list(zip(messages.headings(advice)[1:], phrases, strict=True))


def _charts(advice: Advice) -> list[dict[str, Any]]:
    curves = advice.curves

    def chart(title: str, unit: str, series: dict[str, Any], source: str = "simulated") -> dict[str, Any]:
        axis = f"Time, {advice.window.time_zone}" if advice.window.since else UNDATED_AXIS
        lines = [{"name": name, "values": values} for name, values in series.items()]
        labels = {"title": title, "unit": unit, "source": source, "x_label": axis}
        return labels | {"style": "line", "x": curves.times, "series": lines}

    charts = [chart("Traffic", "requests a second", {"Requests": curves.requests_a_second}, "as replayed")]
    fixed = {messages.NAMES[Plan.FIXED]: curves.replicas[Plan.FIXED]}
    for option in advice.options:
        if not option.size.fixed:
            name = messages.NAMES[option.plan]
            lines = {name: curves.replicas[option.plan], **fixed, "Demand": curves.demand}
            charts.append(chart(f"{name}, {option.size}", "replicas", lines))
    compared = list(dict.fromkeys([advice.recommended, *curves.late_percent]))[:3]
    late = {messages.NAMES[plan]: curves.late_percent[plan] for plan in compared}
    return [*charts, chart("Late requests", "%", late)]
