import numpy as np
import pytest

from fleetops.sizing.prometheus.client import TimeSeries
from fleetops.sizing.prometheus.engines import replicas_in
from fleetops.sizing.prometheus.scrapes import Grid

GRID = Grid(np.arange(0.0, 31, 10), scrape_s=10)


def series_of(values, times=(0, 10, 20, 30), **labels):
    return TimeSeries(labels, np.array(times, float), np.array(values, float))


def test_a_counter_that_falls_has_begun_again_from_zero():
    assert GRID.increase([series_of([100, 110, 4, 14])]) == pytest.approx([10, 4, 10])


def test_a_missed_scrape_loses_neither_the_replica_nor_its_requests():
    counter = series_of([0, 40, 50], times=(0, 20, 30))
    assert GRID.increase([counter]) == pytest.approx([20, 20, 10])
    assert GRID.present([[counter]]).min() == 1


def test_the_engines_of_one_server_are_one_replica():
    series = [series_of([0] * 4, pod=pod, engine=engine) for pod in "ab" for engine in "01"]
    assert GRID.present(replicas_in(series)).mean() == 2
