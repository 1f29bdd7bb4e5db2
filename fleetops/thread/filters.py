from django import forms

from fleetops.record.models import Kind
from fleetops.thread.listing import Query
from fleetops.thread.wording import kind_name

MAX_SEQ = 10**15
KINDS = [(kind, kind_name(kind)) for kind in Kind.values]


class Filters(forms.Form):
    """A list's query string, for pages and JSON."""

    q = forms.CharField(required=False, max_length=200)
    fleet = forms.CharField(required=False, max_length=64)
    kind = forms.CharField(required=False, max_length=32)
    author = forms.CharField(required=False, max_length=64)
    about = forms.IntegerField(required=False, min_value=1, max_value=MAX_SEQ)
    before = forms.IntegerField(required=False, min_value=1, max_value=MAX_SEQ)
    all = forms.BooleanField(required=False)

    def query(self) -> Query:
        return Query(**self.cleaned_data)

    def fault(self) -> str:
        return " ".join(f"'{name}': {errors[0]}" for name, errors in self.errors.items())
