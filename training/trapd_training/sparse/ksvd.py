"""K-SVD dictionary learning: alternates sparse coding by SAMP with an update of one atom at a time."""

import numpy as np
from numpy.random import Generator

from trapd.utils.arrays import Floats
from trapd_training.sparse.samp import TOLERANCE, solve_samp

# Started from the previous atom, these reach the first singular vector at a fraction of an SVD's cost.
POWER_ITERATIONS = 3
# Two atoms with a higher cosine similarity are duplicates.
MAX_COHERENCE = 0.97


def normalize_rows(rows: Floats) -> Floats:
    normalized: Floats = rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-30)
    return normalized


def sample_atoms(signals: Floats, atom_count: int, rng: Generator) -> Floats:
    """Return an initial dictionary of randomly chosen, normalized signals."""
    return normalize_rows(signals[rng.choice(len(signals), atom_count, replace=False)].astype(np.float64))


def fit_ksvd(
    signals: Floats,
    initial_atoms: Floats,
    iteration_count: int,
    tolerance: float = TOLERANCE,
    max_sparsity: int | None = None,
) -> Floats:
    atoms = initial_atoms
    for _ in range(iteration_count):
        weights = solve_samp(signals, atoms, tolerance, max_sparsity)
        atoms = update_atoms(signals, atoms, weights)
    return atoms


def update_atoms(signals: Floats, atoms: Floats, weights: Floats) -> Floats:
    """Return the dictionary with each atom in turn replaced by the best rank-one fit of its residual.

    Unused and duplicate atoms are replaced by the signals with the largest residuals.
    """
    atoms = atoms.copy()
    residuals = signals - weights @ atoms
    unused_indices = []
    for atom_index, atom_weights in enumerate(np.ascontiguousarray(weights.T)):
        rows = np.flatnonzero(atom_weights != 0)
        if not len(rows):
            unused_indices.append(atom_index)
            continue
        atom = atoms[atom_index]
        residuals_without_atom = residuals[rows] + atom_weights[rows, None] * atom
        for _ in range(POWER_ITERATIONS):
            atom = residuals_without_atom @ atom @ residuals_without_atom
            atom /= np.sqrt(atom @ atom)
        atoms[atom_index] = atom
        residuals[rows] = residuals_without_atom - (residuals_without_atom @ atom)[:, None] * atom

    is_duplicate = (np.abs(np.tril(atoms @ atoms.T, -1)) > MAX_COHERENCE).any(axis=1)
    replaced_indices = sorted({*unused_indices, *np.flatnonzero(is_duplicate).tolist()})
    worst_rows = np.argsort(-np.linalg.norm(residuals, axis=1))
    nonzero_worst_rows = worst_rows[signals[worst_rows].any(axis=1)]
    for atom_index, row in zip(replaced_indices, nonzero_worst_rows, strict=False):
        atoms[atom_index] = normalize_rows(signals[row])
    return atoms
