from typing import Any

from django import forms

from fleetops.record.models import Kind
from fleetops.thread.pages.listing import Query
from fleetops.thread.summaries import kind_name

MAX_SEQ = 10**15
# Longer than any headline.
MAX_SEARCH_LENGTH = 300
KINDS = [(kind, kind_name(kind)) for kind in Kind.values]


def _day() -> forms.DateField:
    return forms.DateField(
        required=False,
        input_formats=["%Y-%m-%d", "%d %b %Y", "%d %B %Y"],
        error_messages={"invalid": "Enter a date like 2026-03-24 or 24 Mar 2026."},
    )


class Filters(forms.Form):
    """A list's query string, for pages, feeds and JSON."""

    q = forms.CharField(required=False, max_length=MAX_SEARCH_LENGTH)
    fleet = forms.CharField(required=False, max_length=64)
    kind = forms.CharField(required=False, max_length=32)
    author = forms.CharField(required=False, max_length=64)
    since = _day()
    until = _day()
    about = forms.IntegerField(required=False, min_value=1, max_value=MAX_SEQ)
    before = forms.IntegerField(required=False, min_value=1, max_value=MAX_SEQ)
    all = forms.BooleanField(required=False)

    def clean(self) -> dict[str, Any]:
        since, until = self.cleaned_data.get("since"), self.cleaned_data.get("until")
        if since and until and until < since:
            self.add_error("until", f"{until} is before 'since', {since}. Swap them.")
        return self.cleaned_data

    def query(self) -> Query:
        return Query(**self.cleaned_data)

    def fault(self) -> str:
        return " ".join(f"'{name}': {errors[0]}" for name, errors in self.errors.items())
