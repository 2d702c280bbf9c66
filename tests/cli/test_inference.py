import json
import subprocess
import sys
from collections import Counter

import cv2
import pytest

from support.stations import PLATE, run_trapd
from trapd.vision.image_io import encode_jpeg, read_image

JPEG = encode_jpeg(PLATE.image)


def list_failed_paths(process):
    return [line.split(":")[0] for line in process.stderr.splitlines()]


def test_count_reports_each_invalid_file_and_continues(tmp_path):
    invalid_files = {
        "empty.jpg": b"",
        "truncated.jpg": JPEG[: len(JPEG) // 2],
        "early-end-marker.jpg": JPEG[: len(JPEG) // 2] + JPEG[-2:],
        "truncated.png": cv2.imencode(".png", PLATE.image)[1].tobytes()[:9000],
        "truncated.tif": cv2.imencode(".tif", PLATE.image)[1].tobytes()[:9000],
        "12-bit.png": cv2.imencode(".png", PLATE.image.astype("uint16") * 16)[1].tobytes(),
        "raw.DNG": b"II*\0",
        "text.jpg": b"not an image",
    }
    ignored_files = {"._metadata.jpg": b"x", "readme.txt": b"x"}
    for name, content in (invalid_files | ignored_files | {"好 plate.JPG": JPEG}).items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "empty").mkdir()

    paths = [".", "absent.jpg", "empty"]
    process = run_trapd("count", *paths, "--px-per-mm", 10, "--json", "--fast", cwd=tmp_path)
    assert process.returncode == 1
    assert sorted(list_failed_paths(process)) == sorted([*invalid_files, "absent.jpg", "empty"])
    result = json.loads(process.stdout)
    assert result["image"] == "好 plate.JPG"
    assert len(result["insects"]) == sum(PLATE.true_counts.values())
    assert Counter(result["counts"]) == Counter(insect["label"] for insect in result["insects"])


def test_annotated_images_overwrite_nothing_and_are_not_counted(tmp_path):
    for directory in ("june", "july"):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "a.jpg").write_bytes(JPEG)
    (tmp_path / "july/loop").symlink_to(tmp_path)

    arguments = ["count", ".", "june/a.jpg", "--px-per-mm", 10, "--fast", "--draw", "june"]
    first_output = run_trapd(*arguments, cwd=tmp_path, check=True).stdout
    assert run_trapd(*arguments, cwd=tmp_path, check=True).stdout == first_output
    headings = [line.split(":")[0] for line in first_output.splitlines()[:3]]
    assert headings == ["july/a.jpg", "june/a.jpg", "Total of 2 images"]
    assert (tmp_path / "june/a.jpg").read_bytes() == JPEG
    assert [read_image(path).shape[1] for path in tmp_path.glob("june/*.marked.jpg")] == [1500, 1500]


def test_unreliable_count_is_flagged_in_json_and_on_stderr(tmp_path):
    (tmp_path / "clear.jpg").write_bytes(JPEG)
    (tmp_path / "fogged.jpg").write_bytes(encode_jpeg(cv2.convertScaleAbs(PLATE.image, alpha=0.2, beta=145)))
    options = ["--px-per-mm", 10, "--json", "--fast", "--runtime", "onnxruntime-int8"]
    process = run_trapd("count", ".", *options, cwd=tmp_path, check=True)
    clear, fogged = map(json.loads, process.stdout.splitlines())
    assert clear["at_least"] is False
    assert clear["warnings"] == []
    assert fogged["at_least"] is True
    (warning,) = fogged["warnings"]
    assert warning.keys() == {"code", "text"}
    assert warning["code"] == "low_contrast"
    assert list_failed_paths(process) == ["fogged.jpg"]


@pytest.mark.parametrize("scale", ["0", "-3", "nan", "1e9", "ten"])
def test_invalid_scale_is_usage_error(scale):
    process = run_trapd("count", "a.jpg", "--px-per-mm", scale)
    assert process.returncode == 2
    assert "px-per-mm" in process.stderr


def test_model_directory_without_manifest_is_reported(tmp_path):
    process = run_trapd("count", "a.jpg", "--px-per-mm", 10, "--model", tmp_path)
    assert process.returncode == 1
    assert str(tmp_path / "manifest.json") in process.stderr


@pytest.mark.parametrize(
    ("dataset_name", "options", "min_metrics"),
    [
        ("live-planthoppers", [], {"f1": 0.9}),
        ("planthoppers", [], {"f1": 0.95}),
        ("mirids", [], {"f1": 0.87}),
        # The second stage would take minutes on these.
        ("live-plates", ["--fast"], {"f1": 0.9, "species_mean_recall": 0.55}),
        ("mixed-plates", ["--fast"], {"f1": 0.935, "species_mean_recall": 0.62}),
        ("sticky-cards", ["--fast"], {"f1": 0.66}),
        ("light-trap-plates", ["--fast"], {"f1": 0.83}),
    ],
)
def test_starter_accuracy_by_dataset_scorer(data_directory, dataset_name, options, min_metrics):
    annotation_path = data_directory / dataset_name / "val/annotations.json"
    px_per_mm = json.loads(annotation_path.read_text())["info"]["px_per_mm"]
    count = run_trapd(
        "count", annotation_path.parent, "--px-per-mm", px_per_mm, "--json", *options, check=True
    )
    scorer_command = [sys.executable, data_directory.parent / "tools/score.py", annotation_path]
    scorer = subprocess.run(scorer_command, input=count.stdout, capture_output=True, text=True, check=True)
    metrics = json.loads(scorer.stdout)
    for name, minimum in min_metrics.items():
        assert metrics[name] >= minimum, metrics


def test_onnx_runtime_writes_no_telemetry_files(tmp_path):
    (tmp_path / "a.jpg").write_bytes(JPEG)
    # The environment omits the CI variables, with which ONNX Runtime disables telemetry by itself.
    run_trapd("count", "a.jpg", "--px-per-mm", 10, cwd=tmp_path, env={"HOME": str(tmp_path)}, check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["a.jpg"]
