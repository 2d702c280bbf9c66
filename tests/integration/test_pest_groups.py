"""A model with two pest groups, through the real commands."""

import json
import shutil

import pytest

from support.dataset_writers import save_image, write_text
from support.office import open_office_harness
from support.pest_groups import MOTH_NAMES
from support.stations import PLATE, build_station_config, read_outbox_messages, run_trapd
from support.training import format_overrides, run_trapd_train, write_plate_dataset
from trapd.bundles.bundle import open_bundle
from trapd.config.loader import write_config
from trapd.sim.station import simulate_station
from trapd_training.runs import TrainingRun

pytestmark = pytest.mark.long


def write_moth_bundle(directory):
    """Write the starter with its white-backed planthoppers as the moth `leaf_roller`."""
    shutil.copytree(open_bundle().directory, directory)
    path = directory / "manifest.json"
    manifest = json.loads(path.read_text("utf-8").replace('"white_backed"', '"leaf_roller"'))
    (label,) = (label for label in manifest["labels"] if label["name"] == "leaf_roller")
    label.update(MOTH_NAMES["leaf_roller"]._asdict())
    manifest["groups"] = [{"name": "moth", "chinese_name": MOTH_NAMES["moth"].chinese_name}]
    path.write_text(json.dumps(manifest), "utf-8")
    return directory


def test_fit_keeps_planthoppers_out_of_pest_group(tmp_path, counter):
    renames = {"white_backed": "leaf_roller"}
    dataset = write_plate_dataset(tmp_path / "plates", counter, label_renames=renames)
    write_text(tmp_path / "labels.csv", "label,group,chinese_name\n,moth,螟蛾类\n")
    run_trapd_train(
        *("fit", dataset, "--px-per-mm", 10, "--out", tmp_path / "run"),
        *("--pests", "leaf_roller", "--pest-group", "moth", "--label-table", tmp_path / "labels.csv"),
        *format_overrides(steps=2, batch_size=2),
    )
    taxonomy = TrainingRun.load(tmp_path / "run").manifest.taxonomy
    assert [taxonomy[label].group for label in ("brown", "leaf_roller")] == ["planthopper", "moth"]
    assert taxonomy["moth"] == MOTH_NAMES["moth"]


def test_groups_stay_apart_from_image_to_office(tmp_path):
    bundle_directory = write_moth_bundle(tmp_path / "bundle")
    save_image(tmp_path / "plate.png", PLATE.image[..., ::-1])
    arguments = ("count", tmp_path / "plate.png", "--px-per-mm", 10, "--model", bundle_directory)
    result = json.loads(run_trapd(*arguments, "--fast", "--json").stdout)
    assert result["groups"]["moth"] == result["counts"]["leaf_roller"] > 0
    assert result["labels"]["leaf_roller"] == MOTH_NAMES["leaf_roller"]._asdict()

    config = build_station_config(
        tmp_path, model={"folder": str(bundle_directory)}, alerts={"thresholds": {"moth": 1}}
    )
    with simulate_station(PLATE, config) as station:
        write_config(tmp_path / "trapd.toml", station.config, "test")
        assert run_trapd("run", "--once", cwd=tmp_path).returncode == 0
    (night,) = read_outbox_messages(tmp_path, "night")
    counts = night["counts"]
    assert night["groups"] == {
        "planthopper": counts["brown"] + counts["small_brown"] + counts["other_planthopper"],
        "moth": counts["leaf_roller"],
        "other": counts["other_insect"],
    }
    alerts = {(alert["code"], alert["subject"]) for alert in read_outbox_messages(tmp_path, "alert")}
    assert ("above_threshold", "moth") in alerts

    with open_office_harness(tmp_path) as office:
        office.ingest_payloads(night)
        assert office.database.labels.load_taxonomy()["leaf_roller"] == MOTH_NAMES["leaf_roller"]
