"""Makes a form that shows a secret idempotent, so that a double click or a reload acts only once.

A browser discards the answer to the first of two clicks, so the second must get the same secret.
"""

import json
from base64 import urlsafe_b64encode
from collections.abc import Callable
from datetime import timedelta

from cryptography.fernet import Fernet
from django.db import transaction
from django.http import HttpRequest
from django.utils import timezone
from django.utils.crypto import salted_hmac

from fleetops.accounts.models import Submission

SHOWN_AGAIN_FOR = timedelta(minutes=2)
# Longer than a login, whose end also ends its forms.
KEPT_FOR = timedelta(days=30)


def once(request: HttpRequest, make: Callable[[], str]) -> str | None:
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
    Submission.objects.filter(at__lt=now - KEPT_FOR).delete()
    Submission.objects.filter(at__lt=now - SHOWN_AGAIN_FOR).exclude(answer="").update(answer="")
    if submission.at < now - SHOWN_AGAIN_FOR or not submission.answer:
        return None
    return cipher.decrypt(submission.answer).decode()
