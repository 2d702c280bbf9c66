"""`trapd-train` from the command line."""

import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from support.dataset_writers import save_image, write_text
from support.stations import PLATE, build_station_config, read_outbox_messages
from support.training import (
    LESION_COLORS,
    format_overrides,
    generate_leaf,
    run_trapd_train,
    run_trapd_without_torch,
    write_leaf_classes,
    write_plate_dataset,
)
from trapd.bundles.bundle import open_bundle
from trapd.bundles.manifest import CROP_CLASSIFIER_ROLE, DETECTOR_ROLE
from trapd.cli.lazy_group import load_command_tree
from trapd.config.loader import write_config
from trapd.errors import TrapdError
from trapd.sim.station import find_free_port, simulate_station
from trapd_models.center_point import CenterPointDetector
from trapd_models.crop_classifier import SmallCropClassifier
from trapd_training.cli import main
from trapd_training.engine.checkpoints import Checkpoint
from trapd_training.export.onnx_export import check_against_torch
from trapd_training.runs import RunConflictError, TrainingRun
from trapd_training.tasks.onnx_weights import load_graph_weights

SHORT_RUN = ["--recipe", "seven-layer", *format_overrides(size_px=76, steps=4, batch_size=4)]
EXECUTABLE = Path(sys.executable).with_name("trapd-train")


def list_warning_arguments(caplog, logger_name):
    records = [record for record in caplog.records if record.name == logger_name]
    return [record.args for record in records if record.levelno == logging.WARNING]


def assert_bundle_can_initialize_training(bundle):
    """Assert that `--from` recovers the exported weights, which needs each batch normalization folded."""
    networks = {
        DETECTOR_ROLE: CenterPointDetector(pretrained=False),
        CROP_CLASSIFIER_ROLE: SmallCropClassifier(len(bundle.manifest.labels), pretrained=False),
    }
    for role, network in networks.items():
        load_graph_weights(network, bundle, role)
        graph = bundle.manifest.graphs[role]
        _, height, width, _ = graph.shape_profile.minimum
        check_against_torch(
            network.eval(), bundle.read_file(graph.file), [PLATE.image[None, :height, :width].copy()]
        )


def test_fit_export_and_install_take_images_to_sweep(tmp_path, counter):
    dataset = write_plate_dataset(tmp_path / "我的 plates", counter, label_renames={"brown": "褐飞虱"})
    save_image(tmp_path / "empty/0.png", np.full((300, 300, 3), 180))
    overrides = format_overrides(steps=6, batch_size=4, learning_rate=1e-5)
    run_trapd_train("fit", dataset, "--others", "empty", "--px-per-mm", 10, "--pests", "褐飞虱", *overrides)
    assert "trapd model install runs/counter/bundle" in run_trapd_train("export", "runs/counter")

    bundle = open_bundle(tmp_path / "runs/counter/bundle")
    assert bundle.metadata.groups["褐飞虱"] == "planthopper"
    assert bundle.manifest.other_labels == ["other_insect"]
    assert bundle.metadata.debris_label == "other_insect"
    assert bundle.manifest.errors.miss_rate == 0
    assert "tensorrt-fp16" in bundle.manifest.runtimes
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in bundle.directory.iterdir())
    assert_bundle_can_initialize_training(bundle)

    with simulate_station(PLATE, build_station_config(tmp_path)) as station:
        write_config(tmp_path / "trapd.toml", station.config, "test")
        assert run_trapd_without_torch(tmp_path, "model", "install", bundle.directory).returncode == 0
        assert run_trapd_without_torch(tmp_path, "run", "--once").returncode == 0
    (sweep,) = read_outbox_messages(tmp_path)
    assert sweep["model"] == bundle.id
    assert sum(sweep["counts"].values()) == sum(PLATE.true_counts.values())

    for model in ("runs/counter", bundle.directory):
        assert "1 of 5 images: val" in run_trapd_train("evaluate", model, dataset)
    # The run's data includes the image of --others.
    assert "6 of 6 images: all" in run_trapd_train("evaluate", bundle.directory, "--split", "all")
    with pytest.raises(TrapdError, match="--out"):
        run_trapd_train("export", "runs/counter", "--out", dataset)


def test_torchrun_with_two_processes_matches_single_process(class_dataset):
    arguments = [
        "fit",
        class_dataset,
        *SHORT_RUN,
        *format_overrides(dropout=0, optimizer="sgd", learning_rate=0.01),
    ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [*torchrun, *address, "-m", "trapd_training", *arguments, "--out", "parallel"]
    assert (
        subprocess.check_output(command, env=environment, text=True).count("trapd-train export parallel") == 1
    )
    run_trapd_train(*arguments, "--out", "single")
    run_trapd_train(*arguments, "--out", "reseeded", "--seed", 1)

    weights = {
        name: torch.load(f"{name}/classifier.pt")["average"] for name in ("single", "parallel", "reseeded")
    }
    torch.testing.assert_close(weights["single"], weights["parallel"], atol=1e-5, rtol=1e-3)
    assert not torch.allclose(weights["single"]["head.weight"], weights["reseeded"]["head.weight"], atol=1e-3)


def test_time_limit_ends_run_with_complete_schedule(class_dataset):
    run_trapd_train(
        "fit", class_dataset, *SHORT_RUN, "--set=steps=1000000", "--minutes", 0.02, "--out", "run"
    )
    progress = Checkpoint(Path("run"), "classifier").read_final_progress()
    assert progress.step < 10_000
    assert progress.elapsed_s >= 1.2
    assert Path("run/classifier.png").stat().st_size


def test_finished_run_is_kept_and_rejects_other_settings_or_labels(class_dataset, tmp_path, caplog):
    dataset = shutil.copytree(class_dataset, tmp_path / "data")
    run_directory = Path("runs/seven-layer")
    run_trapd_train("fit", dataset, *SHORT_RUN)
    checkpoint = (run_directory / "classifier.pt").read_bytes()

    run_trapd_train("fit", dataset, *SHORT_RUN)
    assert list_warning_arguments(caplog, "trapd_training.engine.trainer") == [
        ("classifier", 4, 4, run_directory)
    ]
    with pytest.raises(RunConflictError, match="recipe"):
        run_trapd_train("fit", dataset, *SHORT_RUN, "--set=dropout=0.5")
    TrainingRun.load(run_directory).train_paths[0].unlink()
    with pytest.raises(RunConflictError, match="labels"):
        run_trapd_train("fit", dataset, *SHORT_RUN)
    assert (run_directory / "classifier.pt").read_bytes() == checkpoint


def test_empty_validation_split_logs_warning(tmp_path, caplog):
    run_trapd_train("fit", write_leaf_classes(tmp_path / "data", images_per_label=1), *SHORT_RUN)
    assert list_warning_arguments(caplog, "trapd_training.pipeline") == [(0.2,)]


def test_cross_validation_evaluates_each_image_once_out_of_fold(tmp_path):
    rows = ["file,disease,severity"]
    for index in range(12):
        disease = list(LESION_COLORS)[index % 2]
        severity = 1 + index // 6
        save_image(tmp_path / f"data/{index}.png", generate_leaf(index, LESION_COLORS[disease], severity)[0])
        rows.append(f"{index}.png,{disease},{severity}")
    write_text(tmp_path / "data/labels.csv", "\n".join(rows))
    columns = ["--column", "disease", "--column", "severity"]
    tables = json.loads(
        run_trapd_train("fit", "data", *SHORT_RUN, *columns, "--folds", 3, "--json", "--out", "run")
    )

    assert [row["Pictures"] for row in tables["Naming"].values()] == [12, 4, 4, 4]
    assert list(tables["Aspects"]) == ["disease", "severity"]
    runs = [TrainingRun.load(directory) for directory in Path("run").glob("fold-*")]
    assert len({path for run in runs for path in run.validation_paths}) == 12
    assert all(set(run.validation_paths).isdisjoint(run.train_paths) for run in runs)


def test_failed_weight_download_suggests_no_pretrained(class_dataset, tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    command = [EXECUTABLE, "fit", class_dataset, "--recipe", "res2net-4"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "--no-pretrained" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["--recipe", "ssd"], "ssd.*boxes.*classes"),
        (["--set", "network=resnet35"], "resnet35"),
        ([*SHORT_RUN, "--set", "size_px=32"], "size_px=32"),
        ([*SHORT_RUN, *format_overrides(optimizer="sgd", learning_rate=1e30)], r"learning_rate=2e\+29"),
    ],
)
def test_fit_error_names_invalid_value(class_dataset, arguments, pattern):
    with pytest.raises(TrapdError, match=pattern):
        run_trapd_train("fit", class_dataset, *arguments)


def test_inspect_lists_labels_and_writes_contact_sheet(box_dataset):
    assert "white_backed" in run_trapd_train("inspect", box_dataset)
    assert Path("inspection.html").read_text().count("<img") > 5


def test_anchors_compares_clustered_with_stock(box_dataset):
    clustered, stock = (line.split() for line in run_trapd_train("anchors", box_dataset).splitlines()[-2:])
    assert clustered[:3] == ["clustered", "32,", "64"]
    assert stock[:7] == ["stock", "32,", "64,", "128", "0.5,", "1,", "2"]


def test_export_rejects_detector_without_detections(box_dataset):
    overrides = format_overrides(steps=1, batch_size=2, insect_px=4, patch_px=64, width=8, min_score=0.9999)
    run_trapd_train(
        "fit", box_dataset, "--recipe", "ssd-plain", "--no-pretrained", *overrides, "--out", "run"
    )
    with pytest.raises(TrapdError, match=r"min_score=0\.9999"):
        run_trapd_train("export", "run")


def test_help_and_light_commands_do_not_import_torch():
    script = """
import sys, typer
from trapd_training.cli.main import app
for command in ([], ["fit"], ["inspect"], ["evaluate"], ["recipes"]):
    typer.main.get_command(app)([*command, "--help"], standalone_mode=False)
sys.exit("torch" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_missing_train_extra_is_reported(monkeypatch):
    monkeypatch.setattr(main, "REQUIRED_MODULES", ("module_that_is_not_installed",))
    with pytest.raises(TrapdError, match=r"\[train\]"):
        run_trapd_train("export", "run")


def test_every_command_and_parameter_has_help():
    for name, command in load_command_tree(main.app).commands.items():
        assert command.help, name
        assert [parameter.name for parameter in command.params if not parameter.help] == [], name
