"""Describes advice in words. Text for a decision is published, so it never states volume or cost."""

from datetime import datetime
from zoneinfo import ZoneInfo

from fleetops import durations
from fleetops.fleets.proposals import MAX_REPLICAS, Proposal
from fleetops.sizing.advice.inputs import WHOLE_CYCLE
from fleetops.sizing.advice.results import Advice, Option, Plan

LOWER_BOUND = (
    "More replicas may be needed: demand is a lower bound, since requests can leave a queue unmeasured."
)
NAMES = {
    Plan.PRESENT: "Present size",
    Plan.FIXED: "Best fixed",
    Plan.HYBRID: "Best hybrid",
    Plan.FULL: "Full autoscaling",
}


def window(advice: Advice) -> str:
    """Describes the traffic that was simulated, as in "7 cycles of 1 day from ... to ..."."""
    window = advice.window
    if window.seconds < WHOLE_CYCLE * window.cycle_s:
        text, dates = durations.describe(window.seconds), "of traffic that has no dates"
    else:
        cycles = _plural(round(window.seconds / window.cycle_s), "cycle")
        text = f"{cycles} of {durations.describe(window.cycle_s)}"
        dates = "at the end of traffic that has no dates"
    if window.since and window.until:
        zone = ZoneInfo(window.time_zone)
        since, until = (datetime.fromisoformat(at).astimezone(zone) for at in (window.since, window.until))
        pattern = "%b %Y %H:%M:%S" if window.seconds < 1800 else "%b %Y %H:%M"
        dates = f"from {since.day} {since:{pattern}} to {until.day} {until:{pattern}} {window.time_zone}"
    text += f" {dates}"
    if window.coverage_percent < 99.5:
        text += f", of which {window.coverage_percent:g}% is known"
    return text if advice.scale == 1 else f"{text}, at {advice.scale:g} times the traffic"


def method(advice: Advice) -> str:
    window = advice.window
    if not window.windows:
        return f"Each of its {window.requests:,} requests was simulated."
    return (
        f"Its {window.requests:,} requests ran through a fluid model, corrected by {window.windows} sampled "
        f"windows of {durations.describe(window.window_s)} in which every request was simulated."
    )


def caution(advice: Advice) -> str:
    window = advice.window
    if window.cycles >= WHOLE_CYCLE:
        return ""
    known = durations.describe(window.seconds * window.coverage_percent / 100)
    return (
        f"This is less than a cycle: {known} of {durations.describe(window.cycle_s)}. It may miss both the "
        "peak and the trough, so it cannot show whether autoscaling would pay."
    )


def sentence(advice: Advice) -> str:
    text, caveats = _recommendation(advice), ["less than a cycle of traffic"] if caution(advice) else []
    if _model_was_assumed(advice):
        caveats.append("the assumptions listed")
    text += f", based on {' and '.join(caveats)}." if caveats else "."
    return f"{text} {LOWER_BOUND}" if advice.lower_bound else text


def proposal(advice: Advice, option: Option) -> Proposal:
    """Returns the decision that adopts `option`, with its reasons, evidence and prediction."""
    target = durations.describe(advice.system.queue_target_s)
    if option.plan == advice.recommended:
        why = _recommendation(advice)
    else:
        why = f"{_describe_option(option, target)}, where the advice was {advice.choice.size}"
    why += f". Simulated on {window(advice)}."
    if caution(advice):
        why += " That is less than a cycle."
    if _model_was_assumed(advice):
        why += " Some of the simulation's inputs were assumed."
    if advice.lower_bound:
        why += f" {LOWER_BOUND}"
    others = {each.size: each for each in advice.options if each.size != option.size}
    return Proposal(
        option.floor,
        why,
        cites=advice.evidence,
        rejected=[f"{_describe_option(each, target)}." for each in others.values()],
        ceiling=option.ceiling,
        queue_target_s=advice.system.queue_target_s,
        expected_replicas=option.mean_replicas,
        expected_within_percent=option.within_percent,
        advice=advice.id,
    )


def decide_line(advice: Advice) -> list[str]:
    return ["decide", advice.fleet or "FLEET", *proposal(advice, advice.choice).flags()]


def headings(advice: Advice) -> list[str]:
    within = f"Within {durations.describe(advice.system.queue_target_s)}"
    return ["Plan", "Replicas", "Replica-hours", "Cost", within, "Launches", "Losing one at the peak"]


def cells(option: Option) -> list[str]:
    loss, hours = option.losing_one, option.replica_hours
    waits = f", waits up to {durations.describe(loss.longest_wait_s)}" if loss.within_percent < 100 else ""
    return [
        NAMES[option.plan],
        str(option.floor if option.size.fixed else option.size),
        f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}",
        f"{option.cost:,.{0 if option.cost >= 100 else 2}f}",
        f"{option.within_percent:g}%" + ("" if option.keeps_target else " (missed)"),
        f"{option.launches:,}",
        f"{loss.within_percent:g}% within{waits}",
    ]


def _model_was_assumed(advice: Advice) -> bool:
    return any("--price" not in each for each in advice.assumptions)


def _recommendation(advice: Advice) -> str:
    choice, fixed, present = advice.choice, advice.option(Plan.FIXED), advice.option(Plan.PRESENT)
    assert fixed
    target = durations.describe(advice.system.queue_target_s)
    waits = f"{choice.within_percent:g}% of requests wait under {target}"
    if not choice.keeps_target:
        needed = advice.needed or f"over {MAX_REPLICAS:,}"
        shortfall = f"No size up to {choice.ceiling} keeps the target, as it takes {needed}"
        return f"{shortfall}: {choice.size}, only {waits}"
    if not choice.size.fixed:
        verb = "Keep autoscaling" if choice.plan == Plan.PRESENT else "Autoscale"
        saving = 1 - choice.replica_hours / fixed.replica_hours
        hours = "about the same replica-hours as"
        if saving >= 0.005:
            hours = f"{saving:.0%} fewer replica-hours than"
        if not choice.floor:
            waits += " (the first after an idle period waits for a cold start)"
        size = f"between {choice.floor} and {choice.ceiling} replicas"
        return f"{verb} {size}: {waits}, on {hours} a fixed {fixed.floor}"
    verb = "Stay fixed" if not present or present.size.fixed else "Go back to fixed"
    size = f" at {_plural(choice.floor, 'replica')}"
    if present and present.size != choice.size:
        size = f",{size}"
        if present.size.fixed:
            verb = "Change the fixed size"
            size = f" from {present.floor} to {_plural(choice.floor, 'replica')}"
    text = f"{verb}{size}: {waits}"
    if caution(advice):
        return text
    savings = [
        (each.keeps_target, saving)
        for each in advice.options
        if not each.size.fixed and (saving := 1 - each.replica_hours / choice.replica_hours) >= 0.005
    ]
    if not savings:
        return f"{text}, and autoscaling would save nothing"
    keeps_target, saving = max(savings)
    how = f"{saving:.0%}" if keeps_target else "by missing the target"
    return f"{text}, and autoscaling would save only {how}"


def _plural(count: float, noun: str) -> str:
    return f"{count:g} {noun}" if count == 1 else f"{count:g} {noun}s"


def _describe_option(option: Option, target: str) -> str:
    within = f"{option.within_percent:g}% within {target}"
    if option.size.fixed:
        return f"Fixed at {option.floor}: {within}"
    return f"Autoscaling from {option.size}: {_plural(option.mean_replicas, 'replica')} on average, {within}"
