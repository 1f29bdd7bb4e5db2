"""Runs of advice on a fleet of this site, which are kept for its outcomes."""

import secrets
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import datetime, timedelta

import msgspec
from django.db.models import Exists, OuterRef
from django.db.models.fields.json import KT
from django.utils import timezone

from fleetops.errors import Refusal
from fleetops.fleets.models import Decision, Fleet
from fleetops.sizing.advice.advisor import advise
from fleetops.sizing.advice.fleet_inputs import inputs_for
from fleetops.sizing.advice.options import AdviceOptions
from fleetops.sizing.advice.results import Advice
from fleetops.sizing.models import Consultation

# A run that has shown no progress for this long has lost its worker.
SILENT_FOR = timedelta(minutes=5)
KEPT_FOR = timedelta(days=100)


def create_run(
    fleet: Fleet, options: AdviceOptions, progress: Callable[[float], None] = lambda _: None
) -> Advice:
    advice = _advise(fleet, options, progress)
    fleet.consultations.create(question=asdict(options), advice=asdict(advice), progress=1)
    return advice


def answer(consultation: Consultation) -> None:
    """Keeps its progress in the database, for the form to show."""
    row, saved_at = Consultation.objects.filter(id=consultation.id), 0.0

    def progress(share: float) -> None:
        nonlocal saved_at
        if time.monotonic() > saved_at + 0.5:
            saved_at = time.monotonic()
            row.update(progress=share, heard_at=timezone.now())

    options = msgspec.convert(consultation.question, AdviceOptions)
    try:
        progress(0.01)
        advice = _advise(consultation.fleet, options, progress)
    except Refusal as refusal:
        row.update(fault=str(refusal))
    except Exception:
        row.update(fault="The simulation failed. The site's log has the cause.")
        raise
    else:
        row.update(advice=asdict(advice), progress=1)


def _advise(fleet: Fleet, options: AdviceOptions, progress: Callable[[float], None]) -> Advice:
    advice = advise(inputs_for(fleet, options, timezone.now()), options, progress)
    # Random, since it is published: a row's number counts other fleets' advice, and a restore reuses it.
    return replace(advice, id=secrets.token_hex(8))


def advice_in(consultation: Consultation) -> Advice | None:
    return msgspec.convert(consultation.advice, Advice) if consultation.advice else None


def fault_in(consultation: Consultation) -> str:
    lately = timezone.now() - SILENT_FOR
    if consultation.fault or consultation.advice or consultation.heard_at >= lately:
        return consultation.fault
    # Runs start in the order asked, so one that has not begun is queued while an earlier one progresses.
    ahead = Consultation.objects.filter(id__lt=consultation.id, progress__gt=0, heard_at__gte=lately)
    if not consultation.progress and ahead.exists():
        return ""
    return "No worker is running it. Check that the site is up, and ask again."


def forget_old(now: datetime) -> None:
    """Advice that made a decision's prediction stays, since its outcome may be checked again."""
    old = Consultation.objects.filter(asked_at__lt=now - KEPT_FOR).annotate(named=KT("advice__id"))
    old.exclude(Exists(Decision.objects.filter(fleet=OuterRef("fleet"), advice=OuterRef("named")))).delete()
