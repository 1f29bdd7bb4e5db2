"""A page with several forms and buttons. The name of the button that was pressed says which is meant."""

import json
from base64 import urlsafe_b64encode
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from cryptography.fernet import Fernet
from django.contrib import messages
from django.db import transaction
from django.forms import BaseForm
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone
from django.utils.crypto import salted_hmac

from fleetops.accounts.models import Submission
from fleetops.errors import Refusal

Form = TypeVar("Form", bound=BaseForm)
REPLAY_WINDOW = timedelta(minutes=2)
# Longer than a login, whose end also ends its forms.
RETENTION = timedelta(days=30)


def make_secret_once(request: HttpRequest, make: Callable[[], str]) -> str | None:
    """The secret that `make` returns, or returned to the same request just now. None if that was long ago."""
    # Django masks this token with fresh random bytes on each page, and the site stores it nowhere.
    if not request.POST.get("csrfmiddlewaretoken"):
        return make()
    sent = json.dumps([request.user.pk, request.path, sorted(request.POST.lists())])
    digest = salted_hmac(__name__, sent, algorithm="sha512").digest()
    name, cipher, now = digest[:32].hex(), Fernet(urlsafe_b64encode(digest[32:])), timezone.now()
    with transaction.atomic():
        # A second request waits here until the first has committed.
        submission, is_new = Submission.objects.get_or_create(id=name)
        if is_new:
            submission.answer = cipher.encrypt(make().encode()).decode()
            submission.save()
    Submission.objects.filter(at__lt=now - RETENTION).delete()
    Submission.objects.filter(at__lt=now - REPLAY_WINDOW).exclude(answer="").update(answer="")
    if submission.at < now - REPLAY_WINDOW or not submission.answer:
        return None
    return cipher.decrypt(submission.answer).decode()


@dataclass(frozen=True)
class FormResult:
    said: str
    # Shown in the answer itself, so that it is never in a cookie or a session.
    secret: str = ""
    then: str = ""


class MultiForm:
    def __init__(self, request: HttpRequest) -> None:
        self.request = request
        self._forms: dict[str, BaseForm] = {}
        self._done: FormResult | None = None
        self._refusal = ""

    def form(self, name: str, make: Callable[..., Form], act: Callable[[Form], FormResult]) -> None:
        blank = self._forms[name] = make(prefix=name)
        if name in self.request.POST:
            if (sent := make(data=self.request.POST, prefix=name)).is_valid():
                self._try(lambda: act(sent))
            else:
                self._refusal = "Nothing was changed. Correct the errors in the form below."
            self._forms[name] = blank if self._done else sent

    def button(self, name: str, act: Callable[[str], FormResult]) -> None:
        """`act` is given the button's value."""
        if name in self.request.POST:
            self._try(lambda: act(self.request.POST[name].replace("\0", "")))

    def secret(self, make: Callable[[], str], works: Callable[[str], bool], remedy: str) -> str:
        """What `make` returns. It is called once, however often the same form is sent."""
        if (secret := make_secret_once(self.request, make)) is None or not works(secret):
            raise Refusal(f"This form was sent before, so nothing was changed this time. {remedy}")
        return secret

    def respond(self, template: str, context: Callable[[], dict[str, Any]]) -> HttpResponse:
        if self._done and not self._done.secret:
            messages.success(self.request, self._done.said)
            return redirect(self._done.then or self.request.path)
        shown = {"forms": self._forms, "done": self._done, "refusal": self._refusal}
        return render(self.request, template, context() | shown, status=400 if self._refusal else 200)

    def _try(self, act: Callable[[], FormResult]) -> None:
        try:
            self._done = act()
        except Refusal as refusal:
            self._refusal = str(refusal)
