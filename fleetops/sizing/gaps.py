"""Series in which NaN is unknown."""

import numpy as np

from fleetops.sizing.traffic.trace import Floats


def filled(values: Floats, otherwise: float) -> Floats:
    """Each unknown is drawn from the known on either side."""
    known = np.flatnonzero(~np.isnan(values))
    if not len(known):
        return np.full(len(values), otherwise, float)
    return np.asarray(np.interp(np.arange(len(values)), known, values[known]))


def moving_mean(values: Floats, reach: int) -> Floats:
    """Of the known values within so many places. NaN where there are none."""
    sums, known = (np.concatenate([[0], np.nancumsum(each)]) for each in (values, ~np.isnan(values)))
    places = np.arange(len(values))
    low, high = np.maximum(0, places - reach), np.minimum(len(values), places + reach + 1)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray((sums[high] - sums[low]) / (known[high] - known[low]))
