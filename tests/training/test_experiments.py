from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.synthetic_insects import ELLIPSE_BOX, create_ellipse_image, write_plate_record
from trapd.core.detections import Detections
from trapd.errors import TrapdError
from trapd.vision.image_io import write_image
from trapd_training.experiments import baselines, dataset, sparse_coding
from trapd_training.experiments.baselines import (
    extract_aligned_patch,
    extract_handcrafted_features,
    get_blob_boxes,
    segment_blobs,
)
from trapd_training.experiments.dataset import create_insect_sample, sample_insects
from trapd_training.experiments.sparse_coding import PestCounter, merge_imbalanced_sets, run_experiment
from trapd_training.report import Gallery, Table
from trapd_training.sparse import dictionary
from trapd_training.sparse.ksvd import normalize_rows

BASELINE_NAMES = ["BP network", "SVM", "Sparse representation"]


class AlwaysBrownCounter:
    def count_insects(self, image, px_per_mm):
        boxes = get_blob_boxes(segment_blobs(image, px_per_mm))
        return Detections(boxes, ("brown",) * len(boxes), np.ones(len(boxes)))


@pytest.fixture(scope="module", autouse=True)
def reduced_workload():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(dictionary, "KSVD_ITERATIONS", 2)
        monkeypatch.setattr(baselines, "KSVD_ITERATIONS", 1)
        monkeypatch.setattr(dataset, "MAX_EXAMPLES_PER_CLASS", 80)
        monkeypatch.setattr(sparse_coding, "VALIDATION_BLOCK_COUNT", 30)
        yield


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plates")
    return [write_plate_record(directory, seed) for seed in range(4)]


def test_blob_boxes_are_in_image_pixels():
    enlarged = cv2.resize(create_ellipse_image().image, None, fx=2, fy=2)
    assert get_blob_boxes(segment_blobs(enlarged, 20)) == pytest.approx(2 * ELLIPSE_BOX[None], abs=2)


def test_noise_gives_no_blobs():
    noise = np.random.default_rng(0).normal(180, 4, (99, 99, 3)).astype(np.uint8)
    assert segment_blobs(noise, 10) == []


@pytest.mark.parametrize("angle_deg", [0, 55])
def test_handcrafted_features_measure_ellipse_at_any_angle(angle_deg):
    (blob,) = segment_blobs(create_ellipse_image(angle_deg=angle_deg).image, 10)
    features = extract_handcrafted_features(blob)
    length_px, width_px, area_px = np.exp(features[:3])
    assert len(features) == 20
    assert [length_px, width_px] == pytest.approx([41, 17], abs=1.5)
    assert area_px == pytest.approx(np.pi * 41 * 17 / 4, rel=0.1)


def test_aligned_patch_is_rotation_invariant():
    (horizontal,) = segment_blobs(create_ellipse_image().image, 10)
    (rotated,) = segment_blobs(create_ellipse_image(angle_deg=55).image, 10)
    assert (
        normalize_rows(extract_aligned_patch(horizontal)) @ normalize_rows(extract_aligned_patch(rotated))
        > 0.98
    )


@settings(max_examples=25)
@given(st.integers(0, 999))
def test_truncated_crop_has_full_size_and_cuts_insect_at_edge(seed):
    plate = create_ellipse_image()
    sample = create_insect_sample(plate, plate.boxes_px[0], True, np.random.default_rng(seed))
    whole_body = sample.whole.image[..., 0] < 100
    visible_body = sample.truncated.image[..., 0] < 100
    assert 0.23 <= visible_body.sum() / whole_body.sum() <= 0.87
    assert visible_body.sum() > visible_body[1:-1, 1:-1].sum()
    assert visible_body.shape == (160, 160)
    x, y, width, height = cv2.boundingRect(visible_body.astype(np.uint8))
    box_center = sample.truncated.box_px.reshape(2, 2).mean(axis=0)
    assert box_center == pytest.approx([x + width / 2, y + height / 2], abs=1)


@pytest.fixture(scope="module")
def samples(records):
    return sample_insects(records[:1], records[0].labels, 3, np.random.default_rng(0))["synthetic"]


def test_sampling_is_limited_per_category(samples):
    assert [sample.is_pest for sample in samples] == [True] * 3 + [False] * 3


def test_single_class_sets_are_merged(samples):
    merged = merge_imbalanced_sets({"hoppers": samples[:3], "mixed": samples, "bycatch": samples[3:]})
    assert {name: len(members) for name, members in merged.items()} == {"hoppers + bycatch": 6, "mixed": 6}


def test_experiment_reports_dictionary_sparsity_and_baselines(records):
    counters = {
        "always": PestCounter(AlwaysBrownCounter(), ["brown"]),
        "never": PestCounter(AlwaysBrownCounter(), ["white_backed"]),
    }
    sections = run_experiment(records[:3], records[3:], records[0].labels, counters, seed=0)
    sparsity_table, truncation_table, baseline_table = (item for item in sections if isinstance(item, Table))

    atom_gallery = next(section for section in sections if isinstance(section, Gallery))
    (initial_grid, _), (learned_grid, _) = atom_gallery.images
    assert (initial_grid != learned_grid).mean() > 0.2

    errors = [row[sparsity_table.header.index("Error after")] for row in sparsity_table.rows]
    assert errors[0] == pytest.approx(1, abs=1e-3)
    assert errors[-1] == pytest.approx(0, abs=1e-3)
    assert errors == sorted(errors, reverse=True)

    assert f"synthetic: {len(records[3].labels)} pests" in truncation_table.title
    accuracies = {name: cells for name, *cells in truncation_table.rows}
    assert accuracies["never"] == [0.5, 0.5, 0, 0, 1, 1]
    assert accuracies["always"][::2] == [0.5, 1, 0]

    assert [row[0] for row in baseline_table.rows] == BASELINE_NAMES
    for name, f1, *_ in baseline_table.rows:
        assert accuracies[name][0] > 0.75
        assert f1 > 0.85


def test_experiment_without_pests_is_rejected(records):
    with pytest.raises(TrapdError, match=r" 5 .* 0\..*--pests"):
        run_experiment(records[:1], [], ["moth"], {}, seed=0)


def test_experiment_without_other_insects_is_rejected(records, tmp_path):
    plate = create_ellipse_image()
    write_image(tmp_path / "one.png", plate.image)
    record = replace(records[0], path=tmp_path / "one.png", labels=plate.labels, boxes_px=plate.boxes_px)
    with pytest.raises(TrapdError, match=r" 5 .* 0\..*--others"):
        run_experiment([record] * 5, [], ["brown"], {}, seed=0)


def test_experiment_without_validation_insects_is_rejected(records):
    with pytest.raises(TrapdError, match="validation"):
        run_experiment(records[:1], [], records[0].labels, {}, seed=0)
