"""A seeded model of the insects on a plate: they arrive, walk, leave, die, and are blown about."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from trapd.utils.arrays import Floats, Mask

INSECT_DTYPE = np.dtype(
    [
        ("id", np.intp),
        ("position_mm", float, 2),
        # An index into `Population.labels`.
        ("label", np.intp),
        ("is_alive", bool),
        ("is_walking", bool),
        ("arrival_night", np.intp),
    ]
)


@dataclass(frozen=True)
class Behavior:
    """The probabilities are for one living insect and one interval between sweeps."""

    walk_probability: float = 0.4
    leave_probability: float = 0.08
    death_probability: float = 0.05
    # The standard deviation of a walk during one interval, on each axis.
    walk_std_mm: float = 60.0
    dawn_leave_probability: float = 0.9
    # The standard deviation of each day's displacement of a dead insect, on each axis.
    wind_std_mm: float = 0.0
    # The probability that a dead insect is blown off the plate in one day.
    blow_off_probability: float = 0.0

    @classmethod
    def sample(cls, rng: Generator) -> "Behavior":
        """Return a random behavior, for a plate on which insects stay free."""
        return cls(
            walk_probability=rng.uniform(0.1, 0.9),
            leave_probability=rng.uniform(0, 0.15),
            death_probability=rng.uniform(0, 0.12),
            walk_std_mm=float(np.exp(rng.uniform(np.log(5), np.log(150)))),
            dawn_leave_probability=rng.uniform(0.6, 1),
            wind_std_mm=rng.uniform(0, 3),
            blow_off_probability=rng.uniform(0, 0.2),
        )


# On a sticky plate, insects stay where they land.
STICKY_PLATE = Behavior(walk_probability=0, leave_probability=0, dawn_leave_probability=0)


class Population:
    def __init__(self, labels: Sequence[str], size_mm: Floats, behavior: Behavior, rng: Generator) -> None:
        self.labels = list(labels)
        self.insects = np.empty(0, INSECT_DTYPE)
        self.night_index = 0
        self._size_mm = size_mm
        self._behavior = behavior
        self._rng = rng
        self._next_id = 0

    def add_arrivals(self, mean_counts: Floats) -> None:
        """Add a Poisson-distributed number of each label, at uniform positions."""
        label_indices = np.repeat(np.arange(len(self.labels)), self._rng.poisson(mean_counts))
        arrivals = np.zeros(len(label_indices), INSECT_DTYPE)
        arrivals["id"] = self._next_id + np.arange(len(arrivals))
        arrivals["position_mm"] = self._rng.uniform(0, self._size_mm, (len(arrivals), 2))
        arrivals["label"] = label_indices
        arrivals["is_alive"] = True
        arrivals["arrival_night"] = self.night_index
        self._next_id += len(arrivals)
        self.insects = np.concatenate([self.insects, arrivals])

    def advance_interval(self) -> None:
        """Let living insects leave, die or walk."""
        behavior = self._behavior
        self.remove_insects(behavior.leave_probability, self.insects["is_alive"])
        insects = self.insects
        insects["is_alive"] &= ~self._sample_mask(behavior.death_probability)
        insects["is_walking"] = insects["is_alive"] & self._sample_mask(behavior.walk_probability)
        self._displace_insects(insects["is_walking"], behavior.walk_std_mm)

    def advance_day(self) -> None:
        """End the night: living insects leave at dawn, and the wind moves the dead ones."""
        behavior = self._behavior
        self.remove_insects(behavior.dawn_leave_probability, self.insects["is_alive"])
        self.remove_insects(behavior.blow_off_probability, ~self.insects["is_alive"])
        self._displace_insects(~self.insects["is_alive"], behavior.wind_std_mm)
        self.night_index += 1

    def remove_insects(self, probability: float, is_eligible: Mask | bool = True) -> None:
        self.insects = self.insects[~(is_eligible & self._sample_mask(probability))]

    def sample_paths_mm(self, step_count: int, interval_fraction: float) -> Floats:
        """Return (steps, insects, 2) positions over the next `interval_fraction` of an interval."""
        step_std_mm = self._behavior.walk_std_mm * np.sqrt(interval_fraction / step_count)
        is_walking = self.insects["is_walking"]
        paths_mm = np.tile(self.insects["position_mm"], (step_count, 1, 1))
        steps_mm = self._rng.normal(0, step_std_mm, (step_count, is_walking.sum(), 2))
        paths_mm[:, is_walking] = self._reflect_at_edges(paths_mm[:, is_walking] + steps_mm.cumsum(axis=0))
        return paths_mm

    def count_new_insects(self) -> Counter[str]:
        """Count, by label, the insects on the plate that arrived in this night."""
        label_indices = self.insects["label"][self.insects["arrival_night"] == self.night_index]
        return Counter(self.labels[index] for index in label_indices.tolist())

    def _sample_mask(self, probability: float) -> Mask:
        return self._rng.random(len(self.insects)) < probability

    def _displace_insects(self, selected: Mask, std_mm: float) -> None:
        positions_mm = self.insects["position_mm"]
        displacements_mm = self._rng.normal(0, std_mm, (selected.sum(), 2))
        positions_mm[selected] = self._reflect_at_edges(positions_mm[selected] + displacements_mm)

    def _reflect_at_edges(self, positions_mm: Floats) -> Floats:
        reflected_mm: Floats = self._size_mm - np.abs(positions_mm % (2 * self._size_mm) - self._size_mm)
        return reflected_mm
