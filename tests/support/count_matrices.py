"""Count matrices for tests of the analysis."""

from datetime import date, timedelta

import numpy as np

from trapd.core.effective_counts import CountMatrix

FIRST_NIGHT = date(2026, 6, 1)


def get_night(index):
    return FIRST_NIGHT + timedelta(days=int(index))


def build_matrix(*rows, partial_indices=(), first=FIRST_NIGHT):
    """Return a matrix with the stations "s0", "s1" and so on. None is a night that was not observed."""
    counts = np.array(rows, float)
    is_lower_bound = np.zeros(counts.shape, bool)
    is_lower_bound[:, list(partial_indices)] = True
    station_ids = [f"s{index}" for index in range(len(rows))]
    return CountMatrix(station_ids, first, counts, is_lower_bound, np.isfinite(counts).astype(np.uint8))
