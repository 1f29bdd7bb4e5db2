"""Advice in words. What goes into a decision tells nothing of volume or cost, since it is published."""

from datetime import datetime
from zoneinfo import ZoneInfo

from fleetops import durations
from fleetops.fleets.proposals import MAX_REPLICAS, Proposal
from fleetops.sizing.advice.inputs import WHOLE_CYCLE
from fleetops.sizing.advice.results import Advice, Option, Plan

NAMES = {
    Plan.PRESENT: "Present size",
    Plan.FIXED: "Best fixed",
    Plan.HYBRID: "Best hybrid",
    Plan.FULL: "Full autoscaling",
}


def window(advice: Advice) -> str:
    window_ = advice.window
    if window_.since and window_.until:
        since, until = (
            datetime.fromisoformat(each).astimezone(ZoneInfo(window_.time_zone))
            for each in (window_.since, window_.until)
        )
        pattern = "%b %Y %H:%M" + ":%S" * (window_.seconds < 1800)
        dates = f"from {since.day} {since:{pattern}} to {until.day} {until:{pattern}} {window_.time_zone}"
    else:
        dates = "at the end of traffic that has no dates"
    whole = round(window_.seconds / window_.cycle_s)
    if window_.seconds < WHOLE_CYCLE * window_.cycle_s:
        span, dates = (
            durations.describe(window_.seconds),
            dates if window_.since else "of traffic that has no dates",
        )
    else:
        span = f"{whole} cycle{'s' * (whole != 1)} of {durations.describe(window_.cycle_s)}"
    gaps = f", of which {window_.coverage_percent:g}% is known" * (window_.coverage_percent < 99.5)
    return f"{span} {dates}{gaps}" + f", at {advice.scale:g} times the traffic" * (advice.scale != 1)


def method(advice: Advice) -> str:
    window_ = advice.window
    if not window_.windows:
        return f"Each of its {window_.requests:,} requests was simulated."
    return (
        f"Its {window_.requests:,} requests are too many to simulate one by one, so the whole ran as a flow, "
        f"corrected by {window_.windows} seeded windows of {durations.describe(window_.window_s)} in "
        "which every request ran."
    )


def caution(advice: Advice) -> str:
    if advice.window.cycles >= WHOLE_CYCLE:
        return ""
    known = durations.describe(advice.window.seconds * advice.window.coverage_percent / 100)
    return (
        f"This is less than a cycle: {known} of {durations.describe(advice.window.cycle_s)}. It "
        "may hold neither the "
        "peak nor the trough, so it cannot say whether autoscaling would pay."
    )


def sentence(advice: Advice) -> str:
    text = _recommendation(advice)
    hedges = ["less than a cycle of traffic"] * bool(caution(advice))
    hedges += ["the assumptions named"] * any("--price" not in each for each in advice.assumptions)
    return f"{text}, going by {' and '.join(hedges)}." if hedges else f"{text}."


def proposal(advice: Advice, option: Option) -> Proposal:
    target = durations.describe(advice.system.queue_target_s)
    why = _recommendation(advice) if option.plan == advice.recommended else _against_advice(advice, option)
    why += f". Simulated on {window(advice)}."
    why += " That is less than a cycle." * bool(caution(advice))
    why += " Some of the model was assumed." * any("--price" not in each for each in advice.assumptions)
    others = {each.size: each for each in advice.options if each.size != option.size}
    return Proposal(
        option.floor,
        why,
        cites=advice.evidence,
        rejected=[_describe_option(each, target) for each in others.values()],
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
    waits = f", waits up to {durations.describe(loss.longest_wait_s)}" * (loss.within_percent < 100)
    return [
        NAMES[option.plan],
        str(option.floor if option.size.fixed else option.size),
        f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}",
        f"{option.cost:,.{0 if option.cost >= 100 else 2}f}",
        percent(option.within_percent) + " (missed)" * (not option.keeps_target),
        f"{option.launches:,}",
        f"{percent(loss.within_percent)} within{waits}",
    ]


def percent(value: float) -> str:
    return f"{value:g}%"


def _recommendation(advice: Advice) -> str:
    choice, fixed, present = advice.choice, advice.option(Plan.FIXED), advice.option(Plan.PRESENT)
    assert fixed
    waits = (
        f"{percent(choice.within_percent)} of requests wait under "
        f"{durations.describe(advice.system.queue_target_s)}"
    )
    if not choice.keeps_target:
        takes = f"it takes {advice.needed}" if advice.needed else f"it takes over {MAX_REPLICAS:,}"
        return f"No size up to {choice.ceiling} keeps the target, as {takes}: {choice.size}, only {waits}"
    if not choice.size.fixed:
        verb = "Keep autoscaling" if choice.plan == Plan.PRESENT else "Autoscale"
        saving = 1 - choice.replica_hours / fixed.replica_hours
        saves = f"{saving:.0%} fewer" if saving >= 0.005 else "about the same"
        against = f"{saves} replica-hours {'than' if saving >= 0.005 else 'as'} a fixed {fixed.floor}"
        sleeps = " (the first after a quiet spell waits for a cold start)" * (not choice.floor)
        return f"{verb} between {choice.floor} and {choice.ceiling} replicas: {waits}{sleeps}, on {against}"
    verb = "Stay fixed" if not present or present.size.fixed else "Go back to fixed"
    size = f" at {_replicas(choice.floor)}"
    if present and present.size != choice.size:
        size = f",{size}" + f" in place of {present.floor}" * present.size.fixed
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


def _replicas(count: float) -> str:
    return f"{count:g} replica{'s' * (count != 1)}"


def _against_advice(advice: Advice, option: Option) -> str:
    advised = f"where the advice was {advice.choice.size}"
    return f"{_describe_option(option, durations.describe(advice.system.queue_target_s)).removesuffix('.')}, {advised}"


def _describe_option(option: Option, target: str) -> str:
    size = str(option.size).capitalize() if option.size.fixed else f"Autoscaling from {option.size}"
    mean = f"{_replicas(option.mean_replicas)} on average, " * (not option.size.fixed)
    return f"{size}: {mean}{percent(option.within_percent)} within {target}."
