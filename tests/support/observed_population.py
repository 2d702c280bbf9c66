"""A simulated population with its true night counts, seen through a noisy detector on a moving camera."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from support.station_harness import MODEL, STOP_COUNT
from trapd.sim.population import STICKY_PLATE, Behavior, Population

LABELS = list(MODEL.groups)
OTHER_INDEX = LABELS.index("other_insect")
PEST_LABEL_PROBABILITIES = np.array([0.55, 0.3, 0.1, 0.05])
PLATE_SIDE_MM = 400
GRID_SIDE = 8
POSITION_NOISE_MM = 0.15
MAX_INSECT_COUNT = 300_000


@dataclass(frozen=True)
class DetectorErrors:
    # The probability of each predicted label (columns) for each true one. An insect keeps its prediction.
    confusion_matrix: np.ndarray
    miss_rate: float = 0.02
    # The probability that a pest gets a random species in one sweep.
    relabel_rate: float = 0.02
    false_positives_per_sweep: float = 0.3
    # A sweep lasts this fraction of the interval between sweeps. Insects walk on meanwhile.
    sweep_fraction: float = 0.23


def get_model_confusion_matrix():
    rates = MODEL.error_rates.confusion_matrix
    matrix = np.array([[rates[true][predicted] for predicted in LABELS] for true in LABELS])
    return matrix / matrix.sum(axis=1, keepdims=True)


class ObservedPopulation:
    """`behavior` is ignored on a retaining plate. A position on the plate is a complex number, x + iz."""

    def __init__(self, kind, seed, behavior=None, errors=None):
        self.kind = kind
        # By night index: the most new insects present at once, or on a retaining plate the arrivals.
        self.true_counts = defaultdict(Counter)
        # The fraction of the insects that haze hides. The faintest are always hidden first.
        self.hidden_fraction = 0.0
        self._rng = np.random.default_rng(seed)
        behavior = STICKY_PLATE if kind == "retaining" else behavior or Behavior()
        self._population = Population(LABELS, np.full(2, PLATE_SIDE_MM), behavior, self._rng)
        self._errors = errors or DetectorErrors(np.eye(len(LABELS)))
        # By insect id.
        self._label_quantiles, self._contrast_quantiles = self._rng.random((2, MAX_INSECT_COUNT))
        self._rotation = 1
        self._translation_mm = 0

    def add_arrivals(self, night_index, pest_mean, bycatch_mean):
        population = self._population
        population.night_index = night_index
        previous_counts = population.count_new_insects()
        population.add_arrivals(np.append(pest_mean * PEST_LABEL_PROBABILITIES, bycatch_mean))
        if self.kind == "retaining":
            self.true_counts[night_index] += _add_groups(population.count_new_insects() - previous_counts)

    def advance_interval(self, night_index):
        """Let the insects act, and the plate drift, until the next sweep."""
        self._population.night_index = night_index
        self._population.advance_interval()
        self.move_plate(complex(*self._rng.normal(0, 0.1, 2)), 0)
        if self.kind == "live":
            self.true_counts[night_index] |= _add_groups(self._population.count_new_insects())

    def advance_day(self):
        self._population.advance_day()

    def remove_insects(self, probability):
        self._population.remove_insects(probability)

    def move_plate(self, translation_mm, rotation_deg):
        """Translate the plate, and rotate it about its center."""
        self._translation_mm += translation_mm
        self._rotation *= np.exp(1j * np.radians(rotation_deg))

    def detect_insects(self):
        """Sweep the plate, and return `(x_mm, z_mm, label)` for each detection."""
        rng = self._rng
        errors = self._errors
        rows, positions = self._sweep_plate()
        insects = self._population.insects[rows]
        is_detected = rng.random(len(rows)) > errors.miss_rate
        is_detected &= self._contrast_quantiles[insects["id"]] >= self.hidden_fraction

        thresholds = errors.confusion_matrix.cumsum(axis=1)[insects["label"], :-1]
        labels = (self._label_quantiles[insects["id"], None] > thresholds).sum(axis=1)
        is_relabeled = (labels != OTHER_INDEX) & (rng.random(len(rows)) < errors.relabel_rate)
        labels[is_relabeled] = rng.integers(OTHER_INDEX, size=is_relabeled.sum())

        center = PLATE_SIDE_MM / 2 * (1 + 1j)
        positions = (positions - center) * self._rotation + center + self._translation_mm
        positions += rng.normal(0, POSITION_NOISE_MM, (len(rows), 2)) @ (1, 1j)
        detections = [
            (position.real, position.imag, LABELS[label])
            for position, label in zip(positions[is_detected], labels[is_detected], strict=True)
        ]
        false_positions = rng.uniform(0, PLATE_SIDE_MM, (rng.poisson(errors.false_positives_per_sweep), 2))
        return detections + [(x_mm, z_mm, "other_insect") for x_mm, z_mm in false_positions]

    def _sweep_plate(self):
        """Return the row and position of each insect in view at each stop. A walker is seen 0 to n times."""
        paths_mm = self._population.sample_paths_mm(STOP_COUNT, self._errors.sweep_fraction)
        cells = np.minimum(paths_mm * GRID_SIDE // PLATE_SIDE_MM, GRID_SIDE - 1).astype(int)
        columns, grid_rows = cells[..., 0], cells[..., 1]
        serpentine_columns = np.where(grid_rows % 2, GRID_SIDE - 1 - columns, columns)
        stop_indices = grid_rows * GRID_SIDE + serpentine_columns
        is_in_view = stop_indices == np.arange(STOP_COUNT)[:, None]
        return np.nonzero(is_in_view)[1], paths_mm[is_in_view] @ (1, 1j)


def _add_groups(label_counts):
    group_counts = Counter()
    for label, count in label_counts.items():
        group_counts[MODEL.groups[label]] += count
    return label_counts + group_counts
