import numpy as np
import pytest

from trapd.acquisition.calibration import fit_geometry
from trapd.core.geometry import Geometry
from trapd.errors import TrapdError

NOMINAL_GEOMETRY = Geometry(782, 576, 10)


@pytest.mark.parametrize("rotation_deg", [-170, 0, 90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_fit_recovers_any_mounting(rotation_deg, mirrored):
    expected = Geometry(782, 576, 9, rotation_deg, mirrored)
    assert fit_geometry(expected.rotation_matrix * 9, NOMINAL_GEOMETRY) == expected


def test_fit_rejects_unequal_axis_scales():
    with pytest.raises(TrapdError, match="pulses_per_mm"):
        fit_geometry(np.diag([10, 12.5]), NOMINAL_GEOMETRY)
