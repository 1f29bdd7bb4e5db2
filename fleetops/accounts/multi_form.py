"""A page with several forms and buttons. The name of the button that was pressed says which is meant."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from django.contrib import messages
from django.forms import BaseForm
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from fleetops.accounts.submissions import once
from fleetops.errors import Refusal

Form = TypeVar("Form", bound=BaseForm)


@dataclass(frozen=True)
class Done:
    said: str
    # Shown in the answer itself, so that it is never in a cookie or a session.
    secret: str = ""
    then: str = ""


class Desk:
    def __init__(self, request: HttpRequest) -> None:
        self.request = request
        self._forms: dict[str, BaseForm] = {}
        self._done: Done | None = None
        self._refusal = ""

    def form(self, name: str, make: Callable[..., Form], act: Callable[[Form], Done]) -> None:
        blank = self._forms[name] = make(prefix=name)
        if name in self.request.POST:
            if (sent := make(data=self.request.POST, prefix=name)).is_valid():
                self._try(lambda: act(sent))
            else:
                self._refusal = "Nothing was changed. The form below says why."
            self._forms[name] = blank if self._done else sent

    def button(self, name: str, act: Callable[[str], Done]) -> None:
        """`act` is given the button's value."""
        if name in self.request.POST:
            self._try(lambda: act(self.request.POST[name].replace("\0", "")))

    def secret(self, make: Callable[[], str], works: Callable[[str], bool], remedy: str) -> str:
        """What `make` returns. It is called once, however often the same form is sent."""
        if (secret := once(self.request, make)) is None or not works(secret):
            raise Refusal(f"This form was sent before, so nothing was changed this time. {remedy}")
        return secret

    def respond(self, template: str, context: Callable[[], dict[str, Any]]) -> HttpResponse:
        if self._done and not self._done.secret:
            messages.success(self.request, self._done.said)
            return redirect(self._done.then or self.request.path)
        shown = {"forms": self._forms, "done": self._done, "refusal": self._refusal}
        return render(self.request, template, context() | shown, status=400 if self._refusal else 200)

    def _try(self, act: Callable[[], Done]) -> None:
        try:
            self._done = act()
        except Refusal as refusal:
            self._refusal = str(refusal)
