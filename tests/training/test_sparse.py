import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import orthogonal_mp

from support.synthetic_insects import (
    ELLIPSE_ABSORBANCE,
    ELLIPSE_BOX,
    create_ellipse_image,
    write_plate_record,
)
from trapd.errors import TrapdError
from trapd_training.sparse import dictionary
from trapd_training.sparse.dictionary import (
    convert_to_gray,
    extract_otsu_cutout,
    is_foreground,
    merge_blocks,
    reconstruct_cutouts,
    split_into_blocks,
    truncate_cutout,
)
from trapd_training.sparse.ksvd import fit_ksvd, normalize_rows, sample_atoms, update_atoms
from trapd_training.sparse.samp import BATCH_SIZE, compute_relative_errors, solve_samp

PLATE_COLORS = [(200, 200, 200), (90, 90, 90), (0, 200, 220)]


def generate_sparse_problem(rng, *, dimension_count, atom_count, signal_count, sparsity):
    """Return random unit atoms, and weights with `sparsity` nonzero values per signal."""
    atoms = normalize_rows(rng.normal(size=(atom_count, dimension_count)))
    weights = np.zeros((signal_count, atom_count))
    supports = rng.random(weights.shape).argsort(axis=1)[:, :sparsity]
    values = rng.uniform(0.5, 1.5, supports.shape) * rng.choice([-1, 1], supports.shape)
    np.put_along_axis(weights, supports, values, axis=1)
    return atoms, weights


@pytest.fixture(scope="module")
def cutouts(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plates")
    plates = [write_plate_record(directory, seed).load_labeled_image() for seed in range(2)]
    results = [extract_otsu_cutout(plate, box) for plate in plates for box in plate.boxes_px]
    return [cutout for cutout, _ in filter(None, results)]


@pytest.mark.parametrize("sparsity", [0, 1, 5, 11])
def test_samp_recovers_weights_of_unknown_sparsity(sparsity):
    rng = np.random.default_rng(0)
    atoms, weights = generate_sparse_problem(
        rng, dimension_count=64, atom_count=128, signal_count=100, sparsity=sparsity
    )
    np.testing.assert_allclose(solve_samp(weights @ atoms, atoms, tolerance=1e-5), weights, rtol=0, atol=1e-6)


def test_samp_matches_scikit_learn_omp_on_recoverable_supports():
    rng = np.random.default_rng(1)
    atoms, weights = generate_sparse_problem(
        rng, dimension_count=64, atom_count=128, signal_count=60, sparsity=3
    )
    signals = weights @ atoms + rng.normal(0, 0.01, (60, 64))
    omp_weights = orthogonal_mp(atoms.T, signals.T, n_nonzero_coefs=3).T
    np.testing.assert_allclose(
        solve_samp(signals, atoms, tolerance=0, max_sparsity=3), omp_weights, rtol=0, atol=1e-6
    )


def test_samp_backtracking_drops_correlated_atom_that_omp_keeps():
    atoms = np.vstack([np.eye(12), normalize_rows(np.array([1, 1] + [0.2] * 10))])
    signals = atoms[:1] + 0.7 * atoms[1]
    assert orthogonal_mp(atoms.T, signals[0], n_nonzero_coefs=2)[12] > 0.5
    assert solve_samp(signals, atoms, tolerance=0, max_sparsity=2)[0] == pytest.approx(
        [1, 0.7] + [0] * 11, abs=1e-6
    )


@given(st.integers(0, 999), st.integers(1, 12), st.floats(0, 0.9), st.integers(0, 14), st.integers(1, 2))
def test_samp_meets_tolerance_or_reaches_max_sparsity(
    seed, dimension_count, tolerance, max_sparsity, copy_count
):
    rng = np.random.default_rng(seed)
    atoms = np.tile(normalize_rows(rng.normal(size=(2 * dimension_count, dimension_count))), (copy_count, 1))
    signals = rng.normal(size=(6, dimension_count)) * 10.0 ** rng.integers(-3, 4, (6, 1))
    weights = solve_samp(signals, atoms, tolerance, max_sparsity)
    sparsities = np.count_nonzero(weights, axis=1)
    errors = compute_relative_errors(signals, weights @ atoms)
    assert (sparsities <= min(max_sparsity, dimension_count)).all()
    # Both copies of a duplicate atom may enter a support, so even a full support need not span the space.
    exhausted_sparsity = max_sparsity if copy_count == 1 else min(max_sparsity, dimension_count)
    assert ((errors <= tolerance + 1e-4) | (sparsities == exhausted_sparsity)).all()


def test_samp_result_is_independent_of_batch():
    rng = np.random.default_rng(2)
    atoms = normalize_rows(rng.normal(size=(16, 8)))
    signals = rng.normal(size=(BATCH_SIZE + 76, 8))
    assert solve_samp(signals, atoms)[-5:] == pytest.approx(solve_samp(signals[-5:], atoms))


def test_ksvd_recovers_90_percent_of_atoms_from_noisy_signals():
    rng = np.random.default_rng(3)
    true_atoms, weights = generate_sparse_problem(
        rng, dimension_count=20, atom_count=40, signal_count=1000, sparsity=3
    )
    signals = weights @ true_atoms + rng.normal(0, 0.02, (1000, 20))

    def count_recovered(atoms):
        return (np.abs(true_atoms @ atoms.T).max(axis=1) > 0.99).sum()

    initial_atoms = sample_atoms(signals, 40, rng)
    assert count_recovered(initial_atoms) == 0
    assert count_recovered(fit_ksvd(signals, initial_atoms, 30, tolerance=0, max_sparsity=3)) >= 36


def test_atom_update_fits_used_atom_and_replaces_unused_atom():
    signals = np.array([[3.0, 1, 0], [4, 1, 0], [5, 2, 0], [0, 0, 2]])
    weights = np.array([[3.0, 0], [4, 0], [5, 0], [0, 0]])
    first_singular_vector = np.abs(np.linalg.svd(signals[:3])[2][0])
    used_atom, unused_atom = update_atoms(signals, np.eye(3)[:2], weights)
    assert used_atom == pytest.approx(first_singular_vector, abs=1e-6)
    assert unused_atom == pytest.approx([0, 0, 1], abs=1e-6)


def test_blocks_are_row_major_and_round_trip():
    gradient = np.linspace(0.2, 0.6, 64)
    absorbance = np.zeros((64, 64, 3), np.float32)
    absorbance[8:16, 16:24] = gradient.reshape(8, 8, 1) * [1.2, 1, 0.8]
    blocks = split_into_blocks(absorbance)
    assert np.flatnonzero(is_foreground(blocks)).tolist() == [10]
    assert blocks[10] == pytest.approx(gradient, abs=1e-6)
    np.testing.assert_allclose(merge_blocks(blocks, absorbance), absorbance, rtol=0, atol=1e-3)


@pytest.mark.parametrize("plate_color", PLATE_COLORS)
def test_otsu_cutout_is_independent_of_plate_color(plate_color):
    plate = create_ellipse_image(plate_color)
    cutout, tight_box = extract_otsu_cutout(plate, plate.boxes_px[0])
    assert tight_box == pytest.approx(ELLIPSE_BOX, abs=1)
    assert cutout.absorbance.max(axis=(0, 1)) == pytest.approx([ELLIPSE_ABSORBANCE] * 3, abs=0.01)


@pytest.mark.parametrize("plate_color", PLATE_COLORS)
def test_otsu_cutout_of_empty_box_is_none(plate_color):
    assert extract_otsu_cutout(create_ellipse_image(plate_color), np.array([10.0, 10, 60, 60])) is None


def test_reconstruction_approximates_cutout_and_keeps_background_zero(cutouts, monkeypatch):
    monkeypatch.setattr(dictionary, "KSVD_ITERATIONS", 2)
    for original, reconstruction in zip(cutouts, reconstruct_cutouts(cutouts, seed=0), strict=True):
        error = np.linalg.norm(convert_to_gray(reconstruction.absorbance - original.absorbance))
        assert 0.02 < error / np.linalg.norm(convert_to_gray(original.absorbance)) < 0.2
        channel_sums = original.absorbance.sum(axis=(0, 1))
        assert reconstruction.absorbance.sum(axis=(0, 1)) == pytest.approx(channel_sums, rel=0.1)
        assert not reconstruction.absorbance[0, 0].any()
        assert reconstruction.absorbance.dtype == np.float32
        assert reconstruction.px_per_mm == 10


@pytest.mark.parametrize("cutout_count", [0, 2])
def test_dictionary_from_too_few_insects_is_rejected(cutouts, cutout_count):
    with pytest.raises(TrapdError, match=f"{dictionary.ATOM_COUNT} blocks.* {cutout_count} insects"):
        reconstruct_cutouts(cutouts[:cutout_count], seed=0)


@settings(max_examples=25)
@given(st.integers(0, 999))
def test_truncated_cutout_retains_30_to_80_percent_with_new_outline(seed):
    plate = create_ellipse_image()
    whole, _ = extract_otsu_cutout(plate, plate.boxes_px[0])
    truncated = truncate_cutout(whole, np.random.default_rng(seed))
    rows, columns = np.nonzero(truncated.absorbance[..., 0])
    assert 0.3 <= len(rows) / np.count_nonzero(whole.absorbance[..., 0]) <= 0.8
    np.testing.assert_array_equal(truncated.absorbance[rows, columns], whole.absorbance[rows, columns])
    assert np.ptp(truncated.outline_px, axis=0) == pytest.approx([np.ptp(columns), np.ptp(rows)], abs=1)
