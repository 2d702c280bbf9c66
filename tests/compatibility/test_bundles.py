"""Bundles of 0.1.0 keep their ids and count as they did."""

import json
import math

import pytest

from compatibility.release import ADAPTED_BUNDLE_ID, BUNDLE_ID, FIXTURES, read_json, run_trapd

# INT8 kernels round differently from CPU to CPU. Substituting the FP32 detector moves the boxes on
# this frame by up to 0.9 px, and the scores by up to 0.004.
BOX_TOLERANCE_PX = 2
SCORE_TOLERANCE = 0.03


@pytest.mark.parametrize("runtime", ["onnxruntime-fp32", "onnxruntime-int8"])
@pytest.mark.parametrize(
    ("directory_name", "expected_name"),
    [(f"1-{BUNDLE_ID}", "bundle_count.json"), (f"2-{ADAPTED_BUNDLE_ID}", "adapted_bundle_count.json")],
)
def test_count_matches_release(station_directory, directory_name, expected_name, runtime):
    expected = read_json(FIXTURES / "expected" / expected_name)
    options = ["--model", station_directory / "state/models" / directory_name, "--runtime", runtime]
    actual = json.loads(run_trapd("count", FIXTURES / "frame.jpg", "--px-per-mm", 10, "--json", *options))
    assert actual["model"] == expected["model"]
    assert actual["counts"] == expected["counts"]
    assert len(actual["insects"]) == 14
    for insect in expected["insects"]:
        nearest = min(actual["insects"], key=lambda candidate: math.dist(candidate["box"], insect["box"]))
        assert nearest["box"] == pytest.approx(insect["box"], abs=BOX_TOLERANCE_PX)
        assert nearest["label"] == insect["label"]
        assert nearest["score"] == pytest.approx(insect["score"], abs=SCORE_TOLERANCE)


def test_install_keeps_bundle_files_unchanged(station_directory):
    run_trapd("model", "install", FIXTURES / "bundle")
    installed_directory = station_directory / f"state/models/3-{BUNDLE_ID}"
    for path in (FIXTURES / "bundle").iterdir():
        assert (installed_directory / path.name).read_bytes() == path.read_bytes(), path.name
