"""Computes a fleet's next replica count: `scale` is the autoscaling rule.

It has no I/O and no clock, so the controller and the simulator run the same code. Each call takes five steps:

1. Average the arrival rate and the service time. Their product is demand, in slots (Little's law). As in
   Knative there is a stable window and a short one, and a spike in the short one overrides the stable one.
2. Pad demand with a margin for bursts too short to follow, and with headroom for the next surge. Both are
   learned, and take the place of Knative's target utilization and target burst capacity.
3. Turn demand into replicas with Erlang's C formula, and add some to clear an overdue queue. Queue time can
   only correct the count: it is zero until the fleet is full.
4. Scale up once two calls in a row agree. Scale down after a delay, like Ray Serve's `downscale_delay_s`.
   Wake from zero for any request, and go to the floor when idle.
5. Clamp the count to the floor and the ceiling.

A request is "late" if it waits longer than the queue target, or is refused.
"""

from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from math import ceil, erfc, exp, expm1, lgamma, log, sqrt

# The error budget: the share of requests that may be late, over hours and not in every minute.
ERROR_BUDGET = 0.01
# What a one-off sizing aims for. The rest of the budget is for the moments after demand rises.
PLANNED_LATE_SHARE = ERROR_BUDGET / 2

# Step 1. The short and the stable window. Both are longer where requests take longer.
SHORT_WINDOW_S, STABLE_WINDOW_S = 3, 30
# After a spike the arrival rate's window restarts short, and grows back to this.
ARRIVALS_WINDOW_S = 60
# A spike is a short-window rate this many standard deviations above the long-window rate.
SPIKE_DEVIATIONS = 4
# Service time is averaged over this many attempts, or over ARRIVALS_WINDOW_S if that has more.
SERVICE_WINDOW = 100

# Step 2. The margin and the headroom each add at most this share of demand.
MAX_PADDING = 1
# The margin grows while more than this share is late, and shrinks while less is.
MARGIN_LATE_SHARE = ERROR_BUDGET / 3
# With every request late, it fills in this many seconds plus this many cold starts (a miss lasts one).
MARGIN_FILL_S, MARGIN_FILL_STARTS = 30, 20
# The windows of the usual arrival rate, of the relative deviation from it (the swing), and of budget spent.
USUAL_WINDOW_S, SWING_WINDOW_S, BUDGET_WINDOW_S = 3600, 2 * 3600, 4 * 3600
# The swing that is assumed until one is measured, and the part of any swing that is only noise.
INITIAL_SWING, NOISE_SWING = 0.25, 0.02
# Headroom, in swings, for very slow cold starts; and the cold start that gets half of that.
HEADROOM_SWINGS, HALF_HEADROOM_S = 1.5, 130
# Each budget spent adds this share to the headroom, up to this many budgets.
HEADROOM_PER_BUDGET, MAX_BUDGETS_SPENT = 1.5, 3

# Step 3. The highest predicted late share. Replicas are whole and leave late, so the real mean is far lower.
MAX_LATE_SHARE = 0.04
# A backlog is spread over a cold start, or at least this long, and adds at most this share of demand.
MIN_BACKLOG_S, MAX_BACKLOG_SHARE = 5, 0.5
# Erlang's formula is solved and cached on a logarithmic grid, with this many points for each factor of e.
GRID_POINTS = 24

# Step 4. Hysteresis, in standard deviations of the arrival rate, so that noise does not reverse a change.
SCALE_UP_DEVIATIONS, SCALE_DOWN_DEVIATIONS = -1.25, 0.5
# The scale-down delay is half a cold start, within these bounds.
MIN_DELAY_S, MAX_DELAY_S = 30, 180
# A scale-down that is reversed this soon doubles the delay before the same one, up to this many times.
FLAP_WINDOW_S, MAX_DOUBLINGS = 600, 4
# A full replica is slower, so a scale-down assumes the service time of the last scale-up. That is trusted
# for this long, fades over as long again, and counts as at most this many times the current service time.
FULL_SERVICE_TRUSTED_S, MAX_SLOWDOWN = 1800, 4
# A fleet with no traffic for this long goes to its floor.
IDLE_S = 240


@dataclass(frozen=True)
class ScalingConfig:
    floor: int
    ceiling: int
    # 99% of requests should wait less than this for a slot.
    queue_target_s: float
    # Of one replica.
    slots: int
    cold_start_s: float


# Not frozen, which would slow every step of a simulation.
@dataclass(slots=True)
class ScalingMetrics:
    """The fleet now, and its traffic since the last call. The names are stored with each change."""

    ready: int
    starting: int
    in_flight: int
    queued: int
    # How long the oldest queued request has waited.
    waited_s: float = 0
    # The time that the fields below cover. 0 means that traffic is unknown, not that there was none.
    seconds: float = 0
    # Excludes clients' retries, and requests whose clients disconnected after hardly any wait.
    arrived: float = 0
    # Attempts that got a slot.
    admitted: float = 0
    late: float = 0
    # Attempts that ended, and the times for which they had their slots: the sum, and the sum of squares.
    answered: float = 0
    service_s: float = 0
    service_squares: float = 0
    busy_slot_s: float = 0


@dataclass(slots=True)
class ScalerState:
    """What the rule has learned, kept in Redis under these names. Losing it costs only some replica-hours."""

    # The service time's mean and mean square, and how many attempts they average.
    service_s: float = 0
    service_square: float = 0
    answers: float = 0
    # The service time at the last scale-up, and how long ago that was.
    full_service_s: float = 0
    full_age_s: float = 0
    # Moving averages, per second. `averaged_s` is the current window of `arrivals`.
    quick_arrivals: float = 0
    arrivals: float = 0
    admissions: float = 0
    late: float = 0
    busy_slots: float = 0
    averaged_s: float = 0
    usual_arrivals: float = 0
    usual_age_s: float = 0
    # The mean square of the gap between arrivals and usual arrivals, as a share of the greater.
    swing_square: float = INITIAL_SWING**2
    # The error budget spent: 1 is as many late requests as it allows.
    spent: float = 0
    # Shares of demand.
    margin: float = 0
    headroom: float = 0
    # True from a scale-up until its replicas have started and its backlog has cleared.
    catching_up: bool = False
    last_needed: int = 0
    # How long fewer replicas would have been enough, and the count that a scale-down would go to.
    spare_s: float = 0
    spare_peak: int = 0
    # The last scale-down: its count, how long ago it was, and how often it has been reversed.
    fell_to: int = 0
    fell_age_s: float = FLAP_WINDOW_S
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
    # The count that the traffic needs, ignoring the floor and the ceiling.
    needed: int
    # The same for an operator: without the hysteresis, or what it takes to clear the present backlog.
    lasting_need: int
    demand_slots: float
    missing_target: bool


def scale(config: ScalingConfig, count: int, metrics: ScalingMetrics, state: ScalerState) -> ScalingResult:
    """Returns the next count, and updates `state`. `count` is the last one, starting replicas included."""
    overdue = metrics.waited_s > config.queue_target_s
    if metrics.seconds:
        state.full_age_s += metrics.seconds
        state.fell_age_s += metrics.seconds
        _average_service_time(metrics, state)
        _average_traffic(metrics, state)
        _update_margin(config, count, metrics, state)
        _update_headroom(config, count, metrics, state)
    is_active = metrics.arrived or metrics.busy_slot_s or metrics.in_flight or metrics.queued
    state.idle_s = 0 if is_active else state.idle_s + metrics.seconds
    needed = _replicas_needed(config, metrics, state)

    # Step 4.
    wanted, cause = count, ScalingCause.NONE
    if count == 0 and (metrics.queued or metrics.arrived > 0):
        wanted, cause = 1, ScalingCause.WAKE
    elif metrics.seconds:
        if state.idle_s >= IDLE_S:
            wanted, cause = 0, ScalingCause.IDLE
        # A single call can see a burst whose clients have already left.
        elif (confirmed := min(needed, state.last_needed)) > count > 0:
            wanted, cause = confirmed, ScalingCause.QUEUE if overdue else ScalingCause.DEMAND
            if metrics.ready == count:
                state.full_service_s, state.full_age_s = state.service_s, 0
        elif overdue or needed >= count > 0:
            state.spare_s = 0
        else:
            wanted, cause = _scale_down(config, count, metrics.seconds, state), ScalingCause.SPARE
        state.last_needed = needed

    # Step 5.
    clamped = min(max(wanted, config.floor), config.ceiling)
    if clamped == count:
        cause = ScalingCause.NONE
    else:
        state.spare_s, state.catching_up = 0, clamped > count
        if config.floor <= count <= config.ceiling:
            _track_flapping(count, clamped, state)
        else:
            cause = ScalingCause.BOUNDS
    missing = overdue or state.late > max(ERROR_BUDGET * state.arrivals, 1 / STABLE_WINDOW_S)
    lasting = _lasting_need(config, metrics, state) if overdue or needed > config.ceiling else needed
    return ScalingResult(clamped, cause, needed, lasting, max(0, state.arrivals) * _service_s(state), missing)


def scale_down_delay_s(config: ScalingConfig) -> float:
    return min(max(MIN_DELAY_S, config.cold_start_s / 2), MAX_DELAY_S)


def _average_service_time(metrics: ScalingMetrics, state: ScalerState) -> None:
    """Step 1. The window covers a minute at least, so that one busy moment cannot fill it."""
    if ended := metrics.answered:
        window = max(SERVICE_WINDOW, ended * max(1, ARRIVALS_WINDOW_S / metrics.seconds))
        state.answers = min(state.answers + ended, window)
        state.service_s += (metrics.service_s - ended * state.service_s) / state.answers
        state.service_square += (metrics.service_squares - ended * state.service_square) / state.answers


def _average_traffic(metrics: ScalingMetrics, state: ScalerState) -> None:
    """Step 1. Updates the moving averages, and restarts the arrival rate's after a spike."""
    seconds, rate = metrics.seconds, metrics.arrived / metrics.seconds
    short_s, stable_s = max(SHORT_WINDOW_S, state.service_s / 2), max(STABLE_WINDOW_S, state.service_s)
    weight = -expm1(-seconds / stable_s)
    state.admissions += weight * (metrics.admitted / seconds - state.admissions)
    state.late += weight * (metrics.late / seconds - state.late)
    state.busy_slots += weight * (metrics.busy_slot_s / seconds - state.busy_slots)

    state.quick_arrivals += -expm1(-seconds / short_s) * (rate - state.quick_arrivals)
    longest_s = max(ARRIVALS_WINDOW_S, stable_s, seconds)
    state.averaged_s = min(max(state.averaged_s, short_s) + seconds, longest_s)
    state.arrivals += seconds / state.averaged_s * (rate - state.arrivals)
    deviation = sqrt(max(1, state.arrivals * short_s) / 2) / short_s
    if state.quick_arrivals > state.arrivals + SPIKE_DEVIATIONS * deviation:
        state.arrivals, state.averaged_s = state.quick_arrivals, short_s


def _update_margin(config: ScalingConfig, count: int, metrics: ScalingMetrics, state: ScalerState) -> None:
    """Step 2. Real traffic is burstier than Poisson arrivals, by an amount that only late requests reveal."""
    # Lateness is ignored at the ceiling, and during a scale-up that no recent scale-down made necessary.
    is_scaling_up = state.catching_up or metrics.ready < count
    ignored = count >= config.ceiling or (is_scaling_up and state.fell_age_s >= FLAP_WINDOW_S)
    late_share = 0 if ignored else min(1, metrics.late / max(1, metrics.admitted))
    fill_s = MARGIN_FILL_S + MARGIN_FILL_STARTS * config.cold_start_s
    state.margin += (late_share - MARGIN_LATE_SHARE) * metrics.seconds / fill_s
    state.margin = min(max(0, state.margin), MAX_PADDING)
    state.catching_up &= bool(metrics.starting or metrics.queued or metrics.late)


def _update_headroom(config: ScalingConfig, count: int, metrics: ScalingMetrics, state: ScalerState) -> None:
    """Step 2. A surge makes requests late for a whole cold start, unless the capacity is already there."""
    seconds, rate = metrics.seconds, max(state.arrivals, 1 / IDLE_S)
    state.usual_age_s = min(state.usual_age_s, USUAL_WINDOW_S) + seconds
    state.usual_arrivals += seconds / state.usual_age_s * (rate - state.usual_arrivals)
    swing = (rate - state.usual_arrivals) / max(rate, state.usual_arrivals)
    state.swing_square += seconds / (SWING_WINDOW_S + seconds) * (swing * swing - state.swing_square)
    # Headroom would not have helped a fleet at its ceiling, or one that has no replica yet.
    late = metrics.late if metrics.ready and count < config.ceiling else 0
    state.spent += (late / rate / ERROR_BUDGET - seconds * state.spent) / (BUDGET_WINDOW_S + seconds)
    state.spent = min(state.spent, MAX_BUDGETS_SPENT)

    slowness = config.cold_start_s / (config.cold_start_s + HALF_HEADROOM_S)
    swings = HEADROOM_SWINGS * slowness * (1 + HEADROOM_PER_BUDGET * state.spent)
    # It follows the usual traffic, so it is a larger share in a lull and a smaller one during a surge.
    extra_rate = swings * max(0, sqrt(state.swing_square) - NOISE_SWING) * state.usual_arrivals
    state.headroom = min(extra_rate / rate, MAX_PADDING)


def _replicas_needed(config: ScalingConfig, metrics: ScalingMetrics, state: ScalerState) -> int:
    """Step 3. The count to scale up to, for the demand and for any overdue backlog."""
    service_s = _service_s(state)
    demand = _arrival_rate(state, SCALE_UP_DEVIATIONS) * service_s
    needed = _replicas_for(demand, service_s, config, state)
    if metrics.waited_s > config.queue_target_s:
        backlog = metrics.queued * service_s / max(MIN_BACKLOG_S, config.cold_start_s)
        needed = max(needed, ceil((demand + min(backlog, MAX_BACKLOG_SHARE * demand)) / config.slots))
    return min(needed, _most_needed(config, metrics))


def _lasting_need(config: ScalingConfig, metrics: ScalingMetrics, state: ScalerState) -> int:
    service_s = _service_s(state)
    needed = _replicas_for(_arrival_rate(state, 0) * service_s, service_s, config, state)
    return min(needed, _most_needed(config, metrics))


def _most_needed(config: ScalingConfig, metrics: ScalingMetrics) -> int:
    """Twice the requests present: a burst that is over needs nothing, whatever the average says."""
    return 1 + 2 * (metrics.in_flight + metrics.queued) // config.slots


def _scale_down(config: ScalingConfig, count: int, seconds: float, state: ScalerState) -> int:
    """Step 4. Returns a lower count once it has been enough for the whole delay, and until then `count`."""
    service_s = _service_s(state)
    # The trust fades, since losing it at once would remove too many replicas.
    trust = min(max(0, 2 - state.full_age_s / FULL_SERVICE_TRUSTED_S), 1)
    service_s += trust * max(0, min(state.full_service_s, MAX_SLOWDOWN * service_s) - service_s)
    enough = _replicas_for(_arrival_rate(state, SCALE_DOWN_DEVIATIONS) * service_s, service_s, config, state)
    if enough >= count:
        state.spare_s = 0
        return count
    delay_s = scale_down_delay_s(config) * 2 ** (state.falls_undone if enough >= state.fell_to else 0)
    # Only the peak of the delay's second half counts: in the first, the averages are still falling.
    state.spare_peak = enough if state.spare_s <= delay_s / 2 else max(enough, state.spare_peak)
    state.spare_s += seconds
    return state.spare_peak if state.spare_s >= delay_s else count


def _track_flapping(before: int, after: int, state: ScalerState) -> None:
    """Counts scale-downs that were soon reversed. It is not called for changes that a decision forced."""
    if after < before:
        state.falls_undone = state.falls_undone if after == state.fell_to else 0
        state.fell_to, state.fell_age_s = after, 0
    elif before == state.fell_to and state.fell_age_s < FLAP_WINDOW_S:
        state.falls_undone = min(state.falls_undone + 1, MAX_DOUBLINGS)


def _service_s(state: ScalerState) -> float:
    """The mean service time. Requests that are still running count too, through the slots that they use."""
    return max(state.service_s, state.busy_slots / max(state.admissions, 1 / IDLE_S))


def _arrival_rate(state: ScalerState, deviations: float) -> float:
    """The average arrival rate, shifted by that many standard deviations of its estimate."""
    rate = max(0, state.arrivals)
    return max(0, rate + deviations * sqrt(rate / (2 * max(SHORT_WINDOW_S, state.averaged_s))))


def _replicas_for(demand: float, service_s: float, config: ScalingConfig, state: ScalerState) -> int:
    """The fewest replicas at which Poisson arrivals of the padded demand stay within MAX_LATE_SHARE."""
    demand *= 1 + state.margin + state.headroom
    if demand <= 0:
        return 1
    # Erlang assumes exponential service times, for which this is 1. Identical ones halve the wait.
    spread = state.service_square / state.service_s**2 / 2 if state.service_s > 0 else 1
    target = config.queue_target_s / service_s / (0.5 if spread < 0.5 else spread if spread < 1 else 1)
    extra = _extra_slots(round(GRID_POINTS * log(demand)), round(GRID_POINTS * log(target + 1e-9)))
    return int((demand + extra) / config.slots) + 1


@lru_cache(maxsize=1 << 14)
def _extra_slots(log_demand: int, log_target: int) -> float:
    """Bisects for the slots needed beyond demand. The queue target is in service times."""
    demand, target = exp(log_demand / GRID_POINTS), exp(log_target / GRID_POINTS)
    low, high = 0.0, 4 * sqrt(demand) + 4
    for _ in range(12):
        extra = (low + high) / 2
        late_share = _erlang_c(demand + extra, demand) * exp(-extra * target)
        low, high = (extra, high) if late_share > MAX_LATE_SHARE else (low, extra)
    return high


def _erlang_c(slots: float, demand: float) -> float:
    """The probability of having to wait, with Wilson and Hilferty's closed form for the Poisson sum."""
    poisson = exp(slots * log(demand) - demand - lgamma(slots + 1))
    deviations = 3 * sqrt(slots + 1) * (1 - 1 / (9 * slots + 9) - (demand / (slots + 1)) ** (1 / 3))
    erlang_b = 2 * poisson / erfc(-deviations / sqrt(2))
    return slots * erlang_b / (slots - demand + demand * erlang_b)
