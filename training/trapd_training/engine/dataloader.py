"""Batches of generated samples. Each is seeded by its index, so resuming a run does not change them."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from trapd_training.engine.distributed import ProcessGroup, count_cpu_cores, select_device
from trapd_training.sampling import Sample, Sampler

Batch = list[Tensor]
MAX_WORKER_COUNT = 16
VALIDATION_BATCH_COUNT = 4


class SampleDataset(Dataset[Sample]):
    """An unbounded data set, whose item `index` is generated from `seed` and `index`."""

    def __init__(self, sampler: Sampler, seed: int) -> None:
        self._sampler = sampler
        self._seed = seed

    def __getitem__(self, index: int) -> Sample:
        return self._sampler(np.random.default_rng([self._seed, index]))


def create_train_loader(
    dataset: SampleDataset, batch_size: int, steps: range, group: ProcessGroup
) -> Iterable[Batch]:
    """Return this process's shard of the batch of each step in `steps`, which count from 0."""
    shard_size = math.ceil(batch_size / group.world_size)
    samples_per_step = shard_size * group.world_size
    first_index = steps.start * samples_per_step + group.rank
    indices = range(first_index, steps.stop * samples_per_step, group.world_size)
    # On a CPU, workers would compete with torch for the cores.
    worker_count = 0
    if select_device().type != "cpu":
        worker_count = min(MAX_WORKER_COUNT, count_cpu_cores() // group.world_size)
    return DataLoader(
        dataset,
        shard_size,
        sampler=indices,
        num_workers=worker_count,
        collate_fn=_collate_samples,
        multiprocessing_context="fork" if worker_count else None,
    )


def generate_validation_batches(dataset: SampleDataset, batch_size: int) -> list[Batch]:
    indices = range(VALIDATION_BATCH_COUNT * batch_size)
    return list(DataLoader(dataset, batch_size, sampler=indices, collate_fn=_collate_samples))


def _collate_samples(samples: Sequence[Sample]) -> Batch:
    return [
        pad_sequence([torch.from_numpy(np.array(array, order="C")) for array in arrays], batch_first=True)
        for arrays in zip(*samples, strict=True)
    ]
