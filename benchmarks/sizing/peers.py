"""The scaling rules of Kubernetes' HPA, Knative and Ray Serve, restated for the simulator.

Each is called every second. `target` is the desired number of running and queued requests per replica,
and `delay_s` is the scale-down delay.
"""

import math
from collections import deque

from serving.policy.scaling import ScalingMetrics


class RollingMax:
    """The highest desired count in the last `window_s` seconds."""

    def __init__(self, window_s: int) -> None:
        self._window_s = window_s
        self._history: deque[tuple[int, int]] = deque()

    def after(self, now: int, desired: int) -> int:
        history = self._history
        while history and history[-1][1] <= desired:
            history.pop()
        history.append((now, desired))
        while now - history[0][0] > self._window_s:
            history.popleft()
        return history[0][1]


class Hpa:
    def __init__(self, target: float, delay_s: int) -> None:
        self._target, self._peak, self._now = target, RollingMax(delay_s), 0

    def __call__(self, count: int, metrics: ScalingMetrics) -> int:
        self._now += 1
        if self._now % 15:
            return count
        enough = (metrics.in_flight + metrics.queued) / self._target
        desired = count if abs(enough / count - 1) <= 0.1 else math.ceil(enough)
        peak = self._peak.after(self._now, desired)
        return min(desired, max(2 * count, count + 4)) if desired > count else min(count, peak)


class Knative:
    def __init__(self, target: float, delay_s: int) -> None:
        self._target, self._peak, self._now = target, RollingMax(delay_s), 0
        # The load summed since the start, at each of the last 60 seconds and the one before.
        self._sums = deque([0], maxlen=61)
        # As Knative's does, it begins in panic, so it never scales down before it has a minute of data.
        self._panic_until, self._panic_desired = 60, 0

    def __call__(self, count: int, metrics: ScalingMetrics) -> int:
        self._now += 1
        self._sums.append(self._sums[-1] + metrics.in_flight + metrics.queued)
        if self._now % 2:
            return count
        desired, urgent = self._desired(60), self._desired(6)
        if urgent >= 2 * max(1, metrics.ready):
            self._panic_until = self._now + 60
        if self._now < self._panic_until:
            desired = self._panic_desired = max(self._panic_desired or count, desired, urgent)
        else:
            self._panic_desired = 0
        return self._peak.after(self._now, max(desired, metrics.ready // 2))

    def _desired(self, window_s: int) -> int:
        seconds = min(window_s, self._now)
        return math.ceil((self._sums[-1] - self._sums[-1 - seconds]) / seconds / self._target)


class Ray:
    def __init__(self, target: float, delay_s: int) -> None:
        self._target, self._delay_s, self._now = target, delay_s, 0
        self._loads: deque[int] = deque(maxlen=30)
        self._desired = self._side = self._since = 0

    def __call__(self, count: int, metrics: ScalingMetrics) -> int:
        self._now += 1
        self._loads.append(metrics.in_flight + metrics.queued)
        if self._now % 10 == 0:
            self._desired = max(1, math.ceil(sum(self._loads) / len(self._loads) / self._target))
        desired = self._desired or count
        if (side := (desired > count) - (desired < count)) != self._side:
            self._side, self._since = side, self._now
        if side and self._now - self._since >= (30 if side > 0 else self._delay_s):
            self._side = 0
            return desired
        return count
