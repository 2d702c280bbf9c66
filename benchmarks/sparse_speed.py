"""Times SAMP and K-SVD against scikit-learn's OMP and dictionary learning, on the same blocks in one run."""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import sklearn
from sklearn.decomposition import DictionaryLearning, MiniBatchDictionaryLearning
from sklearn.linear_model import orthogonal_mp_gram
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from timing import describe_host, measure_median_s
from trapd.utils.arrays import Floats
from trapd_training.datasets.loader import load_labeled_images
from trapd_training.sparse.dictionary import (
    ATOM_COUNT,
    KSVD_ITERATIONS,
    MAX_SPARSITY,
    extract_otsu_cutout,
    sample_blocks,
)
from trapd_training.sparse.ksvd import fit_ksvd, normalize_rows, sample_atoms
from trapd_training.sparse.samp import TOLERANCE, compute_relative_errors, solve_samp

MAX_BLOCK_COUNT = 2000
REPEAT_COUNT = 3
FIXED_SPARSITY = 8
# The `alpha` of scikit-learn's dictionary learners.
L1_PENALTY = 0.05
KSVD_TITLE = "trapd, K-SVD"


def load_blocks(directory: Path) -> Floats:
    """Return random foreground blocks of the dataset's insects, with unit norm."""
    absorbances = []
    for sample in load_labeled_images(directory):
        for box_px in sample.boxes_px:
            extracted = extract_otsu_cutout(sample, box_px)
            if extracted:
                cutout, _ = extracted
                absorbances.append(cutout.absorbance)
    blocks = sample_blocks(absorbances, MAX_BLOCK_COUNT, np.random.default_rng(0))
    # OMP's tolerance is absolute and SAMP's is relative, so they agree only at unit norm.
    return normalize_rows(blocks.astype(np.float64))


def solve_omp(blocks: Floats, atoms: Floats, **stopping_criterion: float) -> Floats:
    """Return the weights from scikit-learn's faster OMP, which uses the Gram matrix."""
    weights: Floats = orthogonal_mp_gram(
        atoms @ atoms.T, atoms @ blocks.T, norms_squared=np.ones(len(blocks)), **stopping_criterion
    )
    return weights.T


def format_quality(blocks: Floats, atoms: Floats, weights: Floats) -> str:
    """Return the table cells for the mean sparsity and the mean relative error."""
    sparsity = np.count_nonzero(weights, axis=1).mean()
    error = compute_relative_errors(blocks, weights @ atoms).mean()
    return f"{sparsity:.1f} | {error:.3f}"


def compare_dictionary_learning(train_blocks: Floats, validation_blocks: Floats) -> Floats:
    """Print a row per learner, and return K-SVD's atoms. All have the same initial atoms and epoch count."""
    initial_atoms = sample_atoms(train_blocks, ATOM_COUNT, np.random.default_rng(0))

    def fit_sklearn(estimator_type: type, **options: object) -> Floats:
        estimator = estimator_type(
            ATOM_COUNT,
            alpha=L1_PENALTY,
            max_iter=KSVD_ITERATIONS,
            dict_init=initial_atoms.copy(),
            random_state=0,
            **options,
        )
        return normalize_rows(estimator.fit(train_blocks).components_)

    learners: dict[str, Callable[[], Floats]] = {
        "None: random blocks": lambda: initial_atoms,
        KSVD_TITLE: partial(
            fit_ksvd, train_blocks, initial_atoms, KSVD_ITERATIONS, max_sparsity=MAX_SPARSITY
        ),
        "scikit-learn, `MiniBatchDictionaryLearning`": partial(fit_sklearn, MiniBatchDictionaryLearning),
        "scikit-learn, `DictionaryLearning`": partial(
            fit_sklearn, DictionaryLearning, code_init=np.zeros((len(train_blocks), ATOM_COUNT))
        ),
    }
    print(f"| Learning, {len(train_blocks)} blocks | s | Atoms that OMP then needs | Error |")
    print("|---|---|---|---|")
    atoms_by_title = {}
    for title, fit_atoms in learners.items():
        started_s = time.perf_counter()
        atoms = fit_atoms()
        duration_s = time.perf_counter() - started_s
        weights = solve_omp(validation_blocks, atoms, tol=TOLERANCE**2)
        quality = format_quality(validation_blocks, atoms, weights)
        print(f"| {title} | {duration_s:.1f} | {quality} |", flush=True)
        atoms_by_title[title] = atoms
    return atoms_by_title[KSVD_TITLE]


def compare_sparse_coding(blocks: Floats, atoms: Floats) -> None:
    samp = partial(solve_samp, blocks, atoms)
    omp = partial(solve_omp, blocks, atoms)
    solvers: dict[str, Callable[[], Floats]] = {
        f"trapd, SAMP to error {TOLERANCE}": samp,
        f"scikit-learn, OMP to error {TOLERANCE}": partial(omp, tol=TOLERANCE**2),
        f"trapd, SAMP with {FIXED_SPARSITY} atoms": partial(samp, tolerance=0, max_sparsity=FIXED_SPARSITY),
        f"scikit-learn, OMP with {FIXED_SPARSITY} atoms": partial(omp, n_nonzero_coefs=FIXED_SPARSITY),
    }
    print(f"\n| Coding {len(blocks)} held-out blocks | µs per block | Atoms | Error |\n|---|---|---|---|")
    for title, solve in solvers.items():
        us_per_block = measure_median_s(solve, REPEAT_COUNT) * 1e6 / len(blocks)
        print(f"| {title} | {us_per_block:.0f} | {format_quality(blocks, atoms, solve())} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset_directory", type=Path, help="a dataset with COCO boxes in train/ and val/")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    train_blocks = load_blocks(arguments.dataset_directory / "train")
    validation_blocks = load_blocks(arguments.dataset_directory / "val")
    print(f"{describe_host(arguments.threads)}, NumPy {np.__version__}, scikit-learn {sklearn.__version__}\n")
    # scikit-learn warns about each block whose atoms are linearly dependent.
    warnings.simplefilter("ignore")
    with threadpool_limits(arguments.threads):
        atoms = compare_dictionary_learning(train_blocks, validation_blocks)
        compare_sparse_coding(validation_blocks, atoms)


if __name__ == "__main__":
    main()
