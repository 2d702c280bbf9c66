import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from trapd.errors import TrapdError
from trapd_training.engine import trainer
from trapd_training.engine.checkpoints import Checkpoint
from trapd_training.engine.dataloader import SampleDataset, create_train_loader
from trapd_training.engine.distributed import ProcessGroup, get_process_group, run_in_forked_group
from trapd_training.engine.optimization import (
    MovingAverage,
    compute_lr_factor,
    create_optimizer,
    set_learning_rate,
)
from trapd_training.engine.trainer import TrainingSpec, train_network


def sample_line(rng):
    x = rng.normal(size=1).astype(np.float32)
    return x, 3 * x - 1


def compute_squared_error(network, x, y):
    return (network(x) - y).square().mean()


LINE_SPEC = TrainingSpec(
    name="line",
    create_network=lambda: nn.Linear(1, 1),
    train_sampler=sample_line,
    compute_loss=compute_squared_error,
    step_count=300,
    batch_size=8,
    learning_rate=0.1,
    weight_decay=0,
)
SHORT_SPEC = replace(LINE_SPEC, step_count=20)


def limit_steps(spec, step_count):
    """Return `spec` with a sampler that raises InterruptedError after `step_count` batches."""
    remaining = iter(range(step_count * spec.batch_size))

    def sample_or_fail(rng):
        if next(remaining, None) is None:
            raise InterruptedError
        return spec.train_sampler(rng)

    return replace(spec, train_sampler=sample_or_fail)


def create_two_layer_network():
    network = nn.Sequential()
    network.add_module("body", nn.Linear(1, 1))
    network.add_module("head", nn.Linear(1, 1))
    return network


def test_training_fits_line(tmp_path):
    network = train_network(LINE_SPEC, tmp_path)
    assert network.weight.item() == pytest.approx(3, abs=0.01)
    assert network.bias.item() == pytest.approx(-1, abs=0.01)


def test_resumed_training_equals_uninterrupted_training(tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "write_curve", lambda *_: None)
    expected = train_network(SHORT_SPEC, tmp_path / "uninterrupted")
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_S", 0)
    with pytest.raises(InterruptedError):
        train_network(limit_steps(SHORT_SPEC, 8), tmp_path)
    with pytest.raises(TrapdError, match=r"line\.pt"):
        Checkpoint(tmp_path, "line").read_final_progress()
    resumed = train_network(limit_steps(SHORT_SPEC, 12), tmp_path)
    assert torch.equal(resumed.weight, expected.weight)


def test_checkpoint_rejects_different_settings(tmp_path):
    train_network(SHORT_SPEC, tmp_path)
    with pytest.raises(TrapdError, match="learning_rate"):
        train_network(replace(SHORT_SPEC, learning_rate=1), tmp_path)


def test_corrupt_checkpoint_is_reported(tmp_path):
    (tmp_path / "line.pt").write_bytes(b"not a checkpoint")
    with pytest.raises(TrapdError, match=r"line\.pt"):
        train_network(SHORT_SPEC, tmp_path)


def test_early_layers_are_frozen_after_freeze_fraction(tmp_path):
    was_trainable = []

    def compute_loss(network, x, y):
        was_trainable.append(network.body.weight.requires_grad)
        return compute_squared_error(network, x, y)

    spec = replace(
        SHORT_SPEC,
        create_network=create_two_layer_network,
        compute_loss=compute_loss,
        get_early_layers=lambda network: network.body,
    )
    train_network(spec, tmp_path)
    assert was_trainable == [True] * 6 + [False] * 14


@pytest.mark.parametrize(
    ("schedule", "step", "fraction_done", "expected"),
    [
        ("cosine", 1, 0.015, 0.5),
        ("cosine", 1, 0.5, 0.5),
        ("cosine", 1, 1.2, 0),
        ("constant", 900, 0.9, 1),
        ("halving", 500, 0.1, 1),
        ("halving", 501, 0.1, 0.5),
        ("halving", 1001, 0.1, 0.25),
    ],
)
def test_lr_factor_follows_schedule(schedule, step, fraction_done, expected):
    assert compute_lr_factor(schedule, step, fraction_done) == pytest.approx(expected, abs=1e-3)


def test_optimizer_scales_head_rate_and_decays_only_matrices():
    network = create_two_layer_network()
    optimizer = create_optimizer(network, "adamw", weight_decay=0.05, head_lr_multiplier=4)
    set_learning_rate(optimizer, 0.5)
    names = {parameter: name for name, parameter in network.named_parameters()}
    actual = [
        (names[parameter], group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
        for parameter in group["params"]
    ]
    assert actual == [
        ("body.weight", 0.5, 0.05),
        ("body.bias", 0.5, 0),
        ("head.weight", 2, 0.05),
        ("head.bias", 2, 0),
    ]


@torch.no_grad()
def test_moving_average_blends_trainable_state_and_shares_frozen_parameters():
    network = nn.Sequential(nn.Linear(1, 1).requires_grad_(False), nn.BatchNorm1d(1))
    average = MovingAverage(network)
    network[1].weight.fill_(5)
    network[1].running_mean.fill_(8)
    average.update_weights(decay=0.75)
    assert average.network[1].weight.item() == 2
    assert average.network[1].running_mean.item() == 2
    assert average.network[0].weight is network[0].weight


def test_shards_partition_each_batch():
    def load_batches(group):
        loader = create_train_loader(SampleDataset(sample_line, 0), 4, range(3, 5), group)
        return torch.stack([x.flatten() for x, _ in loader])

    expected = load_batches(ProcessGroup(rank=0, world_size=1))
    assert torch.equal(load_batches(ProcessGroup(rank=0, world_size=2)), expected[:, 0::2])
    assert torch.equal(load_batches(ProcessGroup(rank=1, world_size=2)), expected[:, 1::2])


def test_forked_group_reraises_worker_error():
    def fail_in_primary():
        if get_process_group().is_primary:
            raise TrapdError(f"error in child of {os.getppid()}")
        get_process_group().wait_at_barrier()

    with pytest.raises(TrapdError) as raised:
        run_in_forked_group(fail_in_primary, 2)
    assert str(raised.value) == f"error in child of {os.getpid()}"
