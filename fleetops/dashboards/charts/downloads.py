import csv
import re
from collections.abc import Iterable, Sequence

from django.http import HttpResponse
from django.utils.http import content_disposition_header

from fleetops.dashboards.charts.panels import Panel
from fleetops.dashboards.charts.window import Window
from fleetops.times import stamp

Cell = str | float | None
# Where a cell could begin: a spreadsheet may split on any of these, whatever the quotes say.
FORMULA = re.compile(r"""((?:^|[,;\t\r\n])[\s"]*)(?=[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def download(name: str, rows: Iterable[Sequence[Cell]]) -> HttpResponse:
    response = HttpResponse(content_type="text/csv; charset=utf-8")
    response["Content-Disposition"] = content_disposition_header(True, f"{name.replace(':', '-')}.csv") or ""
    csv.writer(response).writerows(map(_cell, row) for row in rows)
    return response


def download_panel(owner: str, panel: Panel, window: Window) -> HttpResponse:
    """A gap is an empty cell."""
    lines = [*panel.lines, *panel.bounds]
    headings = [
        "from",
        *(f"{each.name} ({panel.unit})" for each in lines),
        *(each.name for each in panel.counts),
    ]
    columns = [map(stamp, window.edges[:-1]), *(each.values for each in (*lines, *panel.counts))]
    return download(f"{owner}-{panel.key}-{window.range}", [headings, *zip(*columns, strict=True)])


def _cell(value: Cell) -> Cell:
    if isinstance(value, str):
        return FORMULA.sub(r"\1'", value)
    return f"{value:.6f}".rstrip("0").rstrip(".") if isinstance(value, float) else value
