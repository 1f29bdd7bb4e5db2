"""Searches a long list, and shows one page of it."""

from dataclasses import dataclass
from typing import Any

from django.core.paginator import Page, Paginator
from django.db.models import Q, QuerySet
from django.http import HttpRequest

ROWS_PER_PAGE = 50
MAX_SEARCH_LENGTH = 200


@dataclass(frozen=True)
class Listing:
    page: "Page[Any]"
    search: str
    # The query strings of the neighbouring pages.
    previous: str | None
    next: str | None


def listing(request: HttpRequest, rows: QuerySet[Any], *searched: str, parameter: str = "page") -> Listing:
    """The page that `parameter` names, or the nearest, of the rows that have `q` in a searched field."""
    # PostgreSQL refuses a NUL.
    if search := request.GET.get("q", "").replace("\0", "").strip()[:MAX_SEARCH_LENGTH]:
        rows = rows.filter(Q(*((f"{each}__icontains", search) for each in searched), _connector=Q.OR))
    page = Paginator(rows, ROWS_PER_PAGE).get_page(request.GET.get(parameter))

    def link(number: int) -> str | None:
        (query := request.GET.copy())[parameter] = str(number)
        return f"?{query.urlencode()}" if number in page.paginator.page_range else None

    return Listing(page, search, link(page.number - 1), link(page.number + 1))
