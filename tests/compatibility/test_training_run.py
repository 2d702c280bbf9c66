"""The `run.json`, model card, checkpoints and loss curve of 0.1.0 training runs."""

import json
import re
import shutil
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from compatibility.release import FIXTURES, assert_contains, read_csv, read_json
from trapd_training.engine.checkpoints import Checkpoint
from trapd_training.engine.trainer import TrainingSpec, train_network
from trapd_training.runs import TrainingRun

RUN_DIRECTORY = FIXTURES / "training_run"
CHECKPOINTS = FIXTURES / "checkpoints"


def dump_run():
    return json.loads(TrainingRun.load(RUN_DIRECTORY).model_dump_json())


def create_network():
    layers = OrderedDict(
        frozen=nn.Linear(2, 3),
        hidden=nn.Linear(3, 4),
        norm=nn.BatchNorm1d(4),
        activation=nn.Tanh(),
        head=nn.Linear(4, 1),
    )
    layers["frozen"].requires_grad_(False)
    layers["hidden"].bias.requires_grad_(False)
    return nn.Sequential(layers)


def sample_plane(rng):
    x = rng.normal(size=2).astype(np.float32)
    return x, x[:1] - 2 * x[1:]


# What 0.1.0 trained to write `CHECKPOINTS`.
SPEC = TrainingSpec(
    name="classifier",
    create_network=create_network,
    train_sampler=sample_plane,
    validation_sampler=sample_plane,
    compute_loss=lambda network, x, y: (network(x) - y).square().mean(),
    step_count=60,
    batch_size=8,
    learning_rate=0.02,
    head_lr_multiplier=3,
)


def test_run_round_trip_keeps_every_field():
    run = dump_run()
    assert run["request"]["source"]["val_share"] == 0.4
    assert run["held_out"] == ["/data/plates/2.png", "/data/plates/3.png"]
    assert_contains(run, read_json(RUN_DIRECTORY / "run.json"))


def test_run_resumes_without_pest_group_option(tmp_path):
    shutil.copy(RUN_DIRECTORY / "run.json", tmp_path)
    (tmp_path / "finder.pt").touch()
    run = TrainingRun.load(tmp_path)
    resumed = run.model_copy(update={"request": run.request.model_copy(update={"pest_group": ""})})
    resumed.save_to_directory(tmp_path)
    assert TrainingRun.load(tmp_path) == resumed


def test_card_settings_match_loaded_recipe():
    card = (RUN_DIRECTORY / "MODEL_CARD.md").read_text(encoding="utf-8")
    _header, *rows = re.findall(
        r"^\| (\w+) \| (.+) \|$", card.partition("## Recipe counter")[2], re.MULTILINE
    )
    recipe = TrainingRun.load(RUN_DIRECTORY).request.recipe.model_dump()
    assert len(rows) == 14
    assert_contains({key: str(value) for key, value in recipe.items()}, dict(rows))


def test_finished_checkpoint_loads_moving_average():
    checkpoint = Checkpoint(CHECKPOINTS / "finished", SPEC.name)
    network = create_network()
    checkpoint.load_final_weights(network)
    assert checkpoint.read_final_progress().step == 60
    torch.testing.assert_close(network.state_dict(), torch.load(checkpoint.path)["average"], atol=0, rtol=0)


def test_interrupted_checkpoint_resumes_to_release_weights(tmp_path):
    shutil.copyfile(CHECKPOINTS / "interrupted/classifier.pt", tmp_path / "classifier.pt")
    network = train_network(SPEC, tmp_path)
    expected = torch.load(CHECKPOINTS / "finished/classifier.pt")["average"]
    torch.testing.assert_close(network.state_dict(), expected, atol=1e-6, rtol=1e-5)
    assert [point.step for point in Checkpoint(tmp_path, SPEC.name).read_final_progress().curve] == [
        *range(1, 58),
        60,
    ]


def test_training_writes_release_checkpoint_and_curve(tmp_path):
    train_network(SPEC, tmp_path)
    actual = torch.load(tmp_path / "classifier.pt")
    expected = torch.load(CHECKPOINTS / "finished/classifier.pt")
    assert actual.keys() == expected.keys()
    assert actual["settings"] == expected["settings"]
    assert actual["progress"].keys() == expected["progress"].keys()

    actual_rows = read_csv(tmp_path / "classifier.csv")
    expected_rows = read_csv(CHECKPOINTS / "finished/classifier.csv")
    assert list(actual_rows[0]) == list(expected_rows[0])
    for column in ("step", "learning_rate", "loss", "held_out_loss"):
        expected_values = [float(row[column]) for row in expected_rows]
        assert [float(row[column]) for row in actual_rows] == pytest.approx(expected_values, rel=1e-3)
