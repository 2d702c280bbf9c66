"""Linear interpolation of short gaps in daily series."""

import numpy as np

from trapd.utils.arrays import Floats


def interpolate_gaps(values: Floats, max_gap_length: int) -> Floats:
    """Return `values` with each row's runs of up to `max_gap_length` NaN between two values filled."""
    column_count = values.shape[1]
    indices = np.arange(column_count)
    is_unknown = np.isnan(values)
    previous = np.maximum.accumulate(np.where(is_unknown, -1, indices), axis=1)
    following = np.minimum.accumulate(np.where(is_unknown, column_count, indices)[:, ::-1], axis=1)[:, ::-1]
    is_bridged = (previous >= 0) & (following < column_count) & (following - previous <= max_gap_length + 1)
    rows, columns = np.nonzero(is_unknown & is_bridged)
    before = previous[rows, columns]
    after = following[rows, columns]
    weights = (columns - before) / (after - before)
    interpolated = values.copy()
    interpolated[rows, columns] = (1 - weights) * values[rows, before] + weights * values[rows, after]
    return interpolated
