"""Steady-state formulas: a first guess at a size, and the chance waits that a flow cannot show."""

import math

import numpy as np

from fleetops.sizing.simulation.fleet_model import FleetModel
from fleetops.sizing.traffic.trace import Floats

ROOT_TWO, ROOT_TWO_PI = math.sqrt(2), math.sqrt(2 * math.pi)


def elasticity(system: FleetModel) -> float:
    """How much of a rise in a nearly full replica's batch becomes throughput: 1 if nothing slows."""
    fewer = system.slots - max(1, system.slots // 8)
    if fewer < 1:
        return 1
    gain = math.log(system.slots / system.stretches[-1] / (fewer / system.stretches[fewer]))
    return min(1, max(0.01, gain / math.log(system.slots / fewer)))


def chance_of_waiting(slots: float, demand: float, elastic: float) -> float:
    """Halfin and Whitt's form of Erlang's C. Replicas that speed up as they empty are full less often."""
    if demand <= 0:
        return 0
    if demand >= slots:
        return 1
    room = (slots - demand) / math.sqrt(slots * elastic)
    if room > 7:
        return 0
    below = 0.5 * (1 + math.erf(room / ROOT_TWO))
    chance = 1 / (1 + room * below * ROOT_TWO_PI * math.exp(room * room / 2))
    # However slow a full replica is, it is busy no more than this share of the time.
    return min(chance, demand / slots)


def late_shares(
    system: FleetModel, replicas: Floats, rates: Floats, works_s: Floats, spread: float
) -> Floats:
    """Of arrivals at these steady rates, each with that mean work."""
    slots, service_s = replicas * system.slots, works_s * system.stretches[-1]
    demand, elastic = rates * service_s, elasticity(system)
    waiting = np.array([chance_of_waiting(*each, elastic) for each in zip(slots, demand, strict=True)])
    room = np.maximum(0, slots - demand)
    return np.asarray(waiting * np.exp(-room * system.queue_target_s / (service_s * max(0.5, spread / 2))))


def replicas_for(
    system: FleetModel, rates: Floats, works_s: Floats, spread: float, late_share: float
) -> Floats:
    """The fewest at each rate."""
    replicas = np.floor(rates * works_s * system.stretches[-1] / system.slots) + 1
    short = np.arange(len(rates))
    while len(short):
        short = short[late_shares(system, replicas[short], rates[short], works_s[short], spread) > late_share]
        replicas[short] += 1
    return np.asarray(np.where(rates > 0, replicas, 0))
