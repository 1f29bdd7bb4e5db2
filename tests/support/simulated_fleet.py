"""A fleet with no processes: individual requests in simulated time, sized by the real rule."""

import heapq
import random
from collections import Counter, deque
from dataclasses import dataclass, field

from serving.policy.scaling import ScalerState, ScalingMetrics, scale


@dataclass
class Run:
    # For each second.
    counts: list = field(default_factory=list)
    late: list = field(default_factory=list)
    admitted: list = field(default_factory=list)

    def late_share(self, since=0):
        return sum(self.late[since:]) / sum(self.admitted[since:])

    def changes(self, since=0):
        return sum(a != b for a, b in zip(self.counts[since:], self.counts[since + 1 :], strict=False))


def simulate(config, rates, service, *, seed=0, count=None):
    """`rates` has each second's mean arrivals. `service` takes a Random and the share of slots in use."""
    rng, state, run = random.Random(seed), ScalerState(), Run()
    count = ready = config.floor if count is None else count
    queue, running, starting, traffic = deque(), [], deque(), Counter()
    for second, rate in enumerate(rates):
        while starting and starting[0] <= second:
            ready += bool(starting.popleft())
        # A router's counts reach the rule a second late.
        reported, traffic = traffic, Counter(seconds=1)
        arrival = second + (rng.expovariate(rate) if rate else 1)
        now = second
        while True:
            while queue and len(running) < ready * config.slots:
                took = service(rng, (len(running) + 1) / (ready * config.slots))
                heapq.heappush(running, (now + took, took))
                traffic["admitted"] += 1
                traffic["late"] += now - queue.popleft() > config.queue_target_s
            then = min(arrival, running[0][0] if running else arrival, second + 1)
            traffic["busy_slot_s"] += (then - now) * len(running)
            now = then
            if now == second + 1:
                break
            if now == arrival:
                queue.append(now)
                traffic["arrived"] += 1
                arrival += rng.expovariate(rate)
            else:
                traffic["answered"] += 1
                traffic["service_s"] += (took := heapq.heappop(running)[1])
                traffic["service_squares"] += took**2
        waited_s = now - queue[0] if queue else 0
        metrics = ScalingMetrics(ready, len(starting), len(running), len(queue), waited_s, **reported)
        count = scale(config, count, metrics, state).count
        starting.extend([now + config.cold_start_s] * (count - ready - len(starting)))
        while starting and ready + len(starting) > count:
            starting.pop()
        ready = min(ready, count)
        run.counts.append(count)
        run.late.append(traffic["late"])
        run.admitted.append(traffic["admitted"])
    return run
