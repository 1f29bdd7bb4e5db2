"""How many replicas a fleet needs. Readings in, a count out: no I/O and no clock, so a simulator can run it.

Demand sets the size. Queue time corrects it, and cannot set it alone: it is zero until the fleet is full.
Two things are added to demand: a margin for bursts too short to follow, and headroom for the next surge.
"""

from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from math import ceil, erfc, exp, expm1, lgamma, log, sqrt

# The promise is a budget, to be kept over hours and not in every minute.
BUDGET = 0.01
# For a size that is worked out once. The rest of the budget is for the moments after a rise in demand.
LATE_SHARE = BUDGET / 2
# The late share at which a count is too few. Replicas are whole and leave late, so the mean is far lower.
WORST_LATE_SHARE = 0.04
# Traffic is averaged over these, and over longer where requests take longer.
QUICK_S, STEADY_S, SETTLED_S = 3, 30, 60
# In standard deviations: the quick average is this far above the steady one only if traffic has changed.
STEP = 4
# A rise takes arrivals to be so many lower, and a fall so many higher, so that chance undoes neither.
RISE_DOUBT, FALL_DOUBT = 1.25, 0.5
# A replica goes once it has been spare for half its cold start, within these bounds.
SPARE_S = (30, 180)
# A fall that is undone this soon doubles the wait before the same fall, up to so many times.
UNDONE_S, MOST_DOUBLINGS = 600, 4
IDLE_S = 240
# Queued work is spread over at least a cold start, and adds at most this share of the demand.
CATCH_UP_S, MOST_CATCH_UP = 5, 0.5
# The margin and the headroom each add at most this share of the demand.
MOST_ADDED = 1
# The margin grows while more than this share is late, and fades while less is.
BURSTS_LATE_SHARE = BUDGET / 3
# It is whole after so many seconds of late requests, and so many cold starts: each miss lasts one.
MARGIN_S, MARGIN_STARTS = 30, 20
# The usual arrivals, the swings around them, and the late share are each averaged over so long.
USUAL_S, SWING_S, SPENT_S = 3600, 2 * 3600, 4 * 3600
# Traffic is taken to swing by the first until it is known. Chance alone makes the second.
ASSUMED_SWING, CHANCE_SWING = 0.25, 0.02
# In swings. A cold start this long gets half of it, and an instant one needs none.
HEADROOM, HALF_HEADROOM_S = 1.5, 130
# Each budget spent adds so much to the headroom, up to so many budgets.
CAUTION, MOST_SPENT = 1.5, 3
ANSWERS_AVERAGED = 100
FULL_SERVICE_KEPT_S, MOST_SLOWDOWN = 1800, 4
# Erlang's formula is solved on a grid, with so many points to each factor of e.
GRAIN = 24


@dataclass(frozen=True)
class ScalingConfig:
    floor: int
    ceiling: int
    # 99% of requests wait less than this.
    queue_target_s: float
    slots: int
    cold_start_s: float


# Not frozen, which costs a simulation time at every step.
@dataclass(slots=True)
class ScalingMetrics:
    """The fleet as it is now, and its traffic since the last readings."""

    ready: int
    starting: int
    in_flight: int
    queued: int
    # Of the request that has waited longest, among those still queued.
    waited_s: float = 0
    # How long the traffic was counted. 0 if nothing is known of it, which is not the same as none.
    seconds: float = 0
    # Less those whose callers left before the target had passed.
    arrived: float = 0
    admitted: float = 0
    # Waited longer than the target, or were refused.
    late: float = 0
    answered: float = 0
    # The times that those answers held their slots: their sum, and the sum of their squares.
    service_s: float = 0
    service_squares: float = 0
    busy_slot_s: float = 0


@dataclass(slots=True)
class ScalerState:
    """All that the rule has learned. Losing it costs some replica-hours while it learns again."""

    service_s: float = 0
    service_square: float = 0
    answers: float = 0
    # At the last rise. A full replica is slower, so a fleet with room seems able to spare more than it can.
    full_service_s: float = 0
    full_age_s: float = 0
    # Each second.
    quick_arrivals: float = 0
    arrivals: float = 0
    admissions: float = 0
    late: float = 0
    busy_slots: float = 0
    averaged_s: float = 0
    usual_arrivals: float = 0
    usual_age_s: float = 0
    # The mean square of how far arrivals are from the usual, as a share of the greater.
    swing_square: float = ASSUMED_SWING**2
    # In budgets: 1 is as many late requests as the promise allows.
    spent: float = 0
    # Shares of the demand.
    margin: float = 0
    headroom: float = 0
    catching_up: bool = False
    last_needed: int = 0
    spare_s: float = 0
    spare_peak: int = 0
    fell_to: int = 0
    fell_age_s: float = UNDONE_S
    falls_undone: int = 0
    idle_s: float = 0


class ScalingCause(StrEnum):
    NONE = "none"
    BOUNDS = "bounds"
    WAKE = "wake"
    DEMAND = "demand"
    QUEUE = "queue"
    SPARE = "spare"
    IDLE = "idle"


@dataclass(slots=True)
class ScalingResult:
    count: int
    cause: ScalingCause
    # With no floor or ceiling.
    needed: int
    demand_slots: float
    missing_target: bool


def scale(promise: ScalingConfig, count: int, readings: ScalingMetrics, memory: ScalerState) -> ScalingResult:
    """`count` is the last verdict's, and so includes replicas that are starting. Updates `memory`."""
    behind = readings.waited_s > promise.queue_target_s
    if readings.seconds:
        memory.full_age_s += readings.seconds
        memory.fell_age_s += readings.seconds
        _learn_service(readings, memory)
        _learn_traffic(readings, memory)
        _learn_margin(promise, count, readings, memory)
        _learn_headroom(promise, count, readings, memory)
    if readings.arrived or readings.busy_slot_s or readings.in_flight or readings.queued:
        memory.idle_s = 0
    else:
        memory.idle_s += readings.seconds
    needed = _needed(promise, readings, memory)
    wanted, cause = count, ScalingCause.NONE
    if count == 0 and (readings.queued or readings.arrived > 0):
        wanted, cause = 1, ScalingCause.WAKE
    elif readings.seconds:
        if memory.idle_s >= IDLE_S:
            wanted, cause = 0, ScalingCause.IDLE
        # One reading can be a burst whose callers have already left.
        elif (confirmed := min(needed, memory.last_needed)) > count > 0:
            wanted, cause = confirmed, ScalingCause.QUEUE if behind else ScalingCause.DEMAND
            if readings.ready == count:
                memory.full_service_s, memory.full_age_s = memory.service_s, 0
        elif behind or needed >= count > 0:
            memory.spare_s = 0
        else:
            wanted, cause = _less_the_spare(promise, count, readings.seconds, memory), ScalingCause.SPARE
        memory.last_needed = needed
    bounded = min(max(wanted, promise.floor), promise.ceiling)
    if bounded == count:
        cause = ScalingCause.NONE
    else:
        memory.spare_s, memory.catching_up = 0, bounded > count
        if promise.floor <= count <= promise.ceiling:
            _note_own_change(count, bounded, memory)
        else:
            cause = ScalingCause.BOUNDS
    missing = behind or memory.late > max(BUDGET * memory.arrivals, 1 / STEADY_S)
    return ScalingResult(bounded, cause, needed, max(0, memory.arrivals) * _service_s(memory), missing)


def spare_time_s(promise: ScalingConfig) -> float:
    return min(max(SPARE_S[0], promise.cold_start_s / 2), SPARE_S[1])


def _note_own_change(before: int, after: int, memory: ScalerState) -> None:
    """The rule learns from its falls that prove wrong, and not from those that a decision forced."""
    if after < before:
        memory.falls_undone = memory.falls_undone if after == memory.fell_to else 0
        memory.fell_to, memory.fell_age_s = after, 0
    elif before == memory.fell_to and memory.fell_age_s < UNDONE_S:
        memory.falls_undone = min(memory.falls_undone + 1, MOST_DOUBLINGS)


def _learn_service(readings: ScalingMetrics, memory: ScalerState) -> None:
    if readings.answered:
        # Many answers at once are still only one moment's.
        most = max(ANSWERS_AVERAGED, readings.answered * max(1, SETTLED_S / readings.seconds))
        memory.answers = min(memory.answers + readings.answered, most)
        memory.service_s += (readings.service_s - readings.answered * memory.service_s) / memory.answers
        surprise = readings.service_squares - readings.answered * memory.service_square
        memory.service_square += surprise / memory.answers


def _learn_traffic(readings: ScalingMetrics, memory: ScalerState) -> None:
    seconds, rate = readings.seconds, readings.arrived / readings.seconds
    quick_s, steady_s = max(QUICK_S, memory.service_s / 2), max(STEADY_S, memory.service_s)
    steady = -expm1(-seconds / steady_s)
    memory.admissions += steady * (readings.admitted / seconds - memory.admissions)
    memory.late += steady * (readings.late / seconds - memory.late)
    memory.busy_slots += steady * (readings.busy_slot_s / seconds - memory.busy_slots)

    memory.quick_arrivals += -expm1(-seconds / quick_s) * (rate - memory.quick_arrivals)
    memory.averaged_s = min(max(memory.averaged_s, quick_s) + seconds, max(SETTLED_S, steady_s, seconds))
    memory.arrivals += seconds / memory.averaged_s * (rate - memory.arrivals)
    chance = sqrt(max(1, memory.arrivals * quick_s) / 2) / quick_s
    if memory.quick_arrivals > memory.arrivals + STEP * chance:
        # Traffic has stepped up, so the average begins again.
        memory.arrivals, memory.averaged_s = memory.quick_arrivals, quick_s


def _learn_margin(promise: ScalingConfig, count: int, readings: ScalingMetrics, memory: ScalerState) -> None:
    """Real traffic is burstier than random arrivals, by an amount that only late requests tell."""
    # Unless more replicas cannot be had, or are on their way and no recent fall is to blame.
    is_rising = memory.catching_up or readings.ready < count
    excused = count >= promise.ceiling or (is_rising and memory.fell_age_s >= UNDONE_S)
    late_share = 0 if excused else min(1, readings.late / max(1, readings.admitted))
    whole_s = MARGIN_S + MARGIN_STARTS * promise.cold_start_s
    memory.margin += (late_share - BURSTS_LATE_SHARE) * readings.seconds / whole_s
    memory.margin = min(max(0, memory.margin), MOST_ADDED)
    memory.catching_up &= bool(readings.starting or readings.queued or readings.late)


def _learn_headroom(
    promise: ScalingConfig, count: int, readings: ScalingMetrics, memory: ScalerState
) -> None:
    """A surge is late for a whole cold start, unless the room for it is there already."""
    seconds, rate = readings.seconds, max(memory.arrivals, 1 / IDLE_S)
    memory.usual_age_s = min(memory.usual_age_s, USUAL_S) + seconds
    memory.usual_arrivals += seconds / memory.usual_age_s * (rate - memory.usual_arrivals)
    usual = memory.usual_arrivals
    swing = (rate - usual) / max(rate, usual)
    memory.swing_square += seconds / (SWING_S + seconds) * (swing * swing - memory.swing_square)
    # Headroom would not have helped a fleet at its ceiling, or one that has no replica yet.
    late = readings.late if readings.ready and count < promise.ceiling else 0
    memory.spent += (late / rate / BUDGET - seconds * memory.spent) / (SPENT_S + seconds)
    memory.spent = min(memory.spent, MOST_SPENT)

    slowness = promise.cold_start_s / (promise.cold_start_s + HALF_HEADROOM_S)
    swings = HEADROOM * slowness * (1 + CAUTION * memory.spent)
    # Of the usual traffic, so there is more in a lull, and less on top of a surge.
    room = swings * max(0, sqrt(memory.swing_square) - CHANCE_SWING) * usual
    memory.headroom = min(room / rate, MOST_ADDED)


def _service_s(memory: ScalerState) -> float:
    """Requests that have yet to end count too, by the slots that they hold."""
    return max(memory.service_s, memory.busy_slots / max(memory.admissions, 1 / IDLE_S))


def _arrivals(memory: ScalerState, deviations: float) -> float:
    rate = max(0, memory.arrivals)
    return max(0, rate + deviations * sqrt(rate / (2 * max(QUICK_S, memory.averaged_s))))


def _needed(promise: ScalingConfig, readings: ScalingMetrics, memory: ScalerState) -> int:
    service_s = _service_s(memory)
    demand = _arrivals(memory, -RISE_DOUBT) * service_s
    needed = _replicas_for(demand, service_s, promise, memory)
    if readings.waited_s > promise.queue_target_s:
        backlog = readings.queued * service_s / max(CATCH_UP_S, promise.cold_start_s)
        needed = max(needed, ceil((demand + min(backlog, MOST_CATCH_UP * demand)) / promise.slots))
    # A burst that is over needs nothing, whatever it has done to the average.
    return min(needed, 1 + 2 * (readings.in_flight + readings.queued) // promise.slots)


def _less_the_spare(promise: ScalingConfig, count: int, seconds: float, memory: ScalerState) -> int:
    service_s = _service_s(memory)
    # It fades, since forgetting it at once would drop too many.
    trust = min(max(0, 2 - memory.full_age_s / FULL_SERVICE_KEPT_S), 1)
    service_s += trust * max(0, min(memory.full_service_s, MOST_SLOWDOWN * service_s) - service_s)
    kept = _replicas_for(_arrivals(memory, FALL_DOUBT) * service_s, service_s, promise, memory)
    if kept >= count:
        memory.spare_s = 0
        return count
    # In the first half the averages are still falling.
    hold_s = spare_time_s(promise) * 2 ** (memory.falls_undone if kept >= memory.fell_to else 0)
    memory.spare_peak = kept if memory.spare_s <= hold_s / 2 else max(kept, memory.spare_peak)
    memory.spare_s += seconds
    return memory.spare_peak if memory.spare_s >= hold_s else count


def _replicas_for(demand: float, service_s: float, promise: ScalingConfig, memory: ScalerState) -> int:
    """The fewest at which few enough random arrivals are late."""
    demand *= 1 + memory.margin + memory.headroom
    if demand <= 0:
        return 1
    # Requests that are all alike wait half as long as Erlang's, whose spread is 1.
    spread = memory.service_square / memory.service_s**2 / 2 if memory.service_s > 0 else 1
    patience = promise.queue_target_s / service_s / (0.5 if spread < 0.5 else spread if spread < 1 else 1)
    room = _room(round(GRAIN * log(demand)), round(GRAIN * log(patience + 1e-9)))
    return int((demand + room) / promise.slots) + 1


@lru_cache(maxsize=1 << 14)
def _room(log_demand: int, log_patience: int) -> float:
    """The slots beyond demand at which few enough wait too long. It changes slowly, and so is kept."""
    demand, patience = exp(log_demand / GRAIN), exp(log_patience / GRAIN)
    low, high = 0.0, 4 * sqrt(demand) + 4
    for _ in range(12):
        room = (low + high) / 2
        late_share = _chance_of_waiting(demand + room, demand) * exp(-room * patience)
        low, high = (room, high) if late_share > WORST_LATE_SHARE else (low, room)
    return high


def _chance_of_waiting(slots: float, demand: float) -> float:
    """Erlang's C formula, with Wilson and Hilferty's closed form for its Poisson sum."""
    exactly = exp(slots * log(demand) - demand - lgamma(slots + 1))
    deviations = 3 * sqrt(slots + 1) * (1 - 1 / (9 * slots + 9) - (demand / (slots + 1)) ** (1 / 3))
    blocked = 2 * exactly / erfc(-deviations / sqrt(2))
    return slots * blocked / (slots - demand + demand * blocked)
