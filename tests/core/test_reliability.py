from dataclasses import replace

import pytest

from trapd.core.reliability import FrameEvidence, find_warnings

BARE = FrameEvidence(px_per_mm=10, insect_count=0, pest_lengths_mm=[], expected_length_mm=(2.9, 5.5))
TYPICAL = replace(BARE, insect_count=30, pest_lengths_mm=[4.0] * 10, edge_widths_mm=[0.3] * 7)


@pytest.mark.parametrize(
    ("frames", "expected_codes"),
    [
        ([], []),
        ([BARE], []),
        ([TYPICAL, BARE], []),
        ([replace(BARE, is_dark=True)], ["dark_frame"]),
        ([replace(TYPICAL, pest_lengths_mm=[2.4] * 10)], ["wrong_scale"]),
        ([replace(TYPICAL, pest_lengths_mm=[6.5] * 4)] * 2, ["wrong_scale"]),
        ([replace(TYPICAL, pest_lengths_mm=[6.5] * 4)], []),
        ([replace(TYPICAL, pest_lengths_mm=[20] * 10, expected_length_mm=None)], []),
        ([replace(BARE, rescaled_count=6, better_px_per_mm=30)], ["wrong_scale"]),
        ([replace(BARE, rescaled_count=6, better_px_per_mm=30), *[TYPICAL] * 5], []),
        ([replace(BARE, faint_insect_count=1, faint_pest_count=1)] * 3, ["low_contrast"]),
        ([replace(BARE, faint_insect_count=40)], []),
        ([replace(BARE, faint_insect_count=3, faint_pest_count=1), *[TYPICAL] * 5], []),
        ([replace(TYPICAL, edge_widths_mm=[0.9] * 7)], ["blurred_frame"]),
        ([replace(TYPICAL, edge_widths_mm=[0.9] * 7, px_per_mm=4)], []),
        ([replace(TYPICAL, edge_widths_mm=[0.9] * 7), TYPICAL, TYPICAL], []),
        ([replace(BARE, unexplained_fraction=0.6)], ["unfamiliar_frame"]),
        ([replace(BARE, unexplained_fraction=0.6), *[BARE] * 5], []),
        ([replace(TYPICAL, ambiguous_count=12)], ["unfamiliar_frame"]),
        ([replace(TYPICAL, ambiguous_count=3)], []),
    ],
)
def test_warnings_follow_pooled_evidence(frames, expected_codes):
    codes = [warning.code for warning in find_warnings(frames)]
    assert codes == expected_codes
    assert all(code.makes_count_unreliable for code in codes)
