"""The write, preview and publish flow that all entry forms share. An error keeps the author's text."""

import logging
from collections.abc import Callable
from typing import Any

from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone

from fleetops.errors import Refusal
from fleetops.record import log
from fleetops.record.format import sha256
from fleetops.record.models import Entry
from fleetops.record.visibility import Reader, visible_draft
from fleetops.thread.forms import EntryForm
from fleetops.thread.pages.references import references_of_draft

logger = logging.getLogger(__name__)


def preview_or_publish(
    request: HttpRequest,
    form: EntryForm,
    context: dict[str, Any],
    draft: Callable[[str], log.Draft],
    publish: Callable[[log.Draft], Entry] = log.append,
    refused: Callable[[Refusal], None] = lambda refusal: None,
) -> HttpResponse:
    """Shows a form, previews its entry or publishes it.

    `draft` takes a salt. The same salt and fields give the same body, which the record accepts only once.
    """
    try:
        if form.is_valid():
            if "publish" in request.POST:
                if entry := _publish_as_previewed(form, draft, publish):
                    return redirect("entry", entry.seq)
                context["changed"] = True
            context |= _preview(request, form, draft)
    except Refusal as refusal:
        form.add_error(None, str(refusal))
        refused(refusal)
    except (DatabaseError, OSError):
        logger.exception("An entry could not be stored")
        form.add_error(None, "The site could not save this entry, so nothing was published. Try again.")
    return render(request, "thread/write.html", context | {"form": form}, status=400 if form.errors else 200)


def _preview(request: HttpRequest, form: EntryForm, draft: Callable[[str], log.Draft]) -> dict[str, Any]:
    form.cleaned_data["until"] = timezone.now()
    drafted = draft(salt := log.new_salt())
    token = _preview_token(form, drafted)
    form.set_hidden(salt=salt, until=form.cleaned_data["until"].isoformat(), previewed=token)
    entry = visible_draft(drafted)
    return {"entry": entry, "outgoing": references_of_draft(Reader.of(request.user), entry).outgoing}


def _publish_as_previewed(
    form: EntryForm, draft: Callable[[str], log.Draft], publish: Callable[[log.Draft], Entry]
) -> Entry | None:
    """Publishes the entry. Returns None if it differs from its preview, after an edit or a fleet change."""
    try:
        with log.drafting(lambda: draft(form.cleaned_data["salt"])) as final:
            if _preview_token(form, final) == form.cleaned_data["previewed"]:
                return publish(final)
            return _already_published(form)
    except Refusal:
        if entry := _already_published(form):
            return entry
        raise


def _already_published(form: EntryForm) -> Entry | None:
    """The entry that the first half of a double click published, which can change the second's draft."""
    body_digest, _, rest = form.cleaned_data["previewed"].partition(" ")
    is_unedited = rest.endswith(form.visible_digest())
    return Entry.objects.filter(body_digest=body_digest).first() if is_unedited else None


def _preview_token(form: EntryForm, draft: log.Draft) -> str:
    return f"{sha256(draft.content)} {draft.withheld} {form.visible_digest()}"
