"""Sparsity-adaptive matching pursuit (SAMP), batched over signals. Signals and atoms are rows."""

import numpy as np

from trapd.utils.arrays import Floats, Indices

TOLERANCE = 0.1
# Each stage enlarges the support by this fraction, and by at least one atom. Large stages cost the most.
SUPPORT_GROWTH = 0.25
# Bounds the memory of a stage's normal equations.
BATCH_SIZE = 1024
# Regularizes the normal equations of linearly dependent atoms.
RIDGE = 1e-10
# A smaller relative error or improvement is rounding noise.
EPSILON = 1e-7
# Up to this `k`, repeated argmax is faster than a partition.
MAX_ARGMAX_PASSES = 12


def solve_samp(
    signals: Floats, atoms: Floats, tolerance: float = TOLERANCE, max_sparsity: int | None = None
) -> Floats:
    """Return sparse weights such that `weights @ atoms` has a relative error of at most `tolerance`.

    The atoms must have unit norm. A signal that needs more than `max_sparsity` atoms keeps a larger error.
    So may one whose support fills up with duplicate atoms, each of which occupies a slot.
    """
    max_rank = min(atoms.shape)
    max_support_size = max_rank if max_sparsity is None else min(max_rank, max_sparsity)
    atoms = np.asarray(atoms, np.float64)
    gram_matrix = atoms @ atoms.T
    weights = np.zeros((len(signals), len(atoms)))
    for start in range(0, len(signals), BATCH_SIZE):
        pursuit = _BatchPursuit(signals[start : start + BATCH_SIZE], atoms, gram_matrix, tolerance)
        pursuit.run_stages(max_support_size)
        rows, slots = np.nonzero(pursuit.weights)
        weights[start + rows, pursuit.supports[rows, slots]] = pursuit.weights[rows, slots]
    return weights


def compute_relative_errors(signals: Floats, reconstructions: Floats) -> Floats:
    error_energies = _compute_energies(signals - reconstructions)
    errors: Floats = np.sqrt(error_energies / np.maximum(_compute_energies(signals), 1e-30))
    return errors


class _BatchPursuit:
    """A batch of signals, each with its best support so far. `rows` are indices into the batch."""

    def __init__(self, signals: Floats, atoms: Floats, gram_matrix: Floats, tolerance: float) -> None:
        self._signals = signals
        self._atoms = atoms
        self._gram_matrix = gram_matrix
        self._max_rank = min(atoms.shape)
        self._projections = signals @ atoms.T
        # Single precision is enough to rank atoms, and twice as fast.
        self._ranking_atoms = atoms.T.astype(np.float32)
        self._residuals = signals.astype(np.float32)
        self._residual_energies = _compute_energies(signals.astype(np.float64))
        self._target_energies = max(tolerance, EPSILON) ** 2 * self._residual_energies
        # `weights[row, slot]` is the weight of the atom `supports[row, slot]`.
        self.weights = np.zeros((len(signals), self._max_rank))
        self.supports = np.zeros(self.weights.shape, np.intp)

    def run_stages(self, max_support_size: int) -> None:
        """Enlarge and refine the supports until every signal converges or has `max_support_size` atoms."""
        active_rows = self._select_unconverged(np.arange(len(self._signals)))
        support_size = 0
        while len(active_rows) and support_size < max_support_size:
            added_count = min(max(int(SUPPORT_GROWTH * support_size), 1), max_support_size - support_size)
            # Pruning right away would stall on atoms that are as correlated as blocks of insects are.
            candidates = self._extend_supports(active_rows, support_size, added_count)
            improved_rows = self._accept_supports(active_rows, candidates, np.inf)
            support_size += added_count
            self._backtrack_supports(improved_rows, support_size)
            active_rows = self._select_unconverged(active_rows)

    def _select_unconverged(self, rows: Indices) -> Indices:
        return rows[self._residual_energies[rows] > self._target_energies[rows]]

    def _backtrack_supports(self, rows: Indices, support_size: int) -> None:
        """Fit each support with extra candidates and keep the largest weights, until nothing improves."""
        # More candidates than dimensions fit any signal, and then their weights rank nothing.
        extra_count = min(support_size, self._max_rank - support_size)
        if support_size == 1 or extra_count == 0:
            return
        rows = self._select_unconverged(rows)
        while len(rows):
            candidates = self._extend_supports(rows, support_size, extra_count)
            best_slots = _find_top_k(np.abs(self._solve_least_squares(rows, candidates)), support_size)
            is_changed = best_slots.max(axis=1) >= support_size
            supports = np.take_along_axis(candidates, best_slots, axis=1)[is_changed]
            rows = rows[is_changed]
            improved_rows = self._accept_supports(
                rows, supports, self._residual_energies[rows] * (1 - EPSILON)
            )
            rows = self._select_unconverged(improved_rows)

    def _extend_supports(self, rows: Indices, support_size: int, extra_count: int) -> Indices:
        """Return each support, followed by the `extra_count` other atoms that best match its residual."""
        supports = self.supports[rows, :support_size]
        correlations = np.abs(self._residuals[rows] @ self._ranking_atoms)
        np.put_along_axis(correlations, supports, -1, axis=1)
        return np.hstack([supports, _find_top_k(correlations, extra_count)])

    def _solve_least_squares(self, rows: Indices, supports: Indices) -> Floats:
        flat_indices = supports[:, :, None] * len(self._gram_matrix) + supports[:, None, :]
        normal_matrices = self._gram_matrix.take(flat_indices)
        normal_matrices += RIDGE * np.eye(supports.shape[1])
        return np.linalg.solve(normal_matrices, self._projections[rows[:, None], supports, None])[..., 0]

    def _accept_supports(self, rows: Indices, supports: Indices, max_energies: Floats | float) -> Indices:
        """Store each support whose residual energy is below `max_energies`, and return the rows stored."""
        support_size = supports.shape[1]
        weights = self._solve_least_squares(rows, supports)
        residuals = self._signals[rows] - (weights[:, None] @ self._atoms[supports])[:, 0]
        energies = _compute_energies(residuals)
        is_accepted = energies < max_energies
        accepted_rows = rows[is_accepted]
        self.supports[accepted_rows, :support_size] = supports[is_accepted]
        self.weights[accepted_rows, :support_size] = weights[is_accepted]
        self._residuals[accepted_rows] = residuals[is_accepted]
        self._residual_energies[accepted_rows] = energies[is_accepted]
        return accepted_rows


def _find_top_k(values: Floats, k: int) -> Indices:
    """Return the column indices of each row's `k` largest values. May overwrite `values`."""
    if k > MAX_ARGMAX_PASSES:
        return np.argpartition(values, -k, axis=1)[:, -k:]
    rows = np.arange(len(values))
    columns = np.empty((len(values), k), np.intp)
    for rank in range(k):
        columns[:, rank] = values.argmax(axis=1)
        values[rows, columns[:, rank]] = -np.inf
    return columns


def _compute_energies(signals: Floats) -> Floats:
    """Return the squared norm of each row."""
    energies: Floats = np.einsum("ij,ij->i", signals, signals)
    return energies
