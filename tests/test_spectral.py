"""The spectral energy mover's distance, against its definition in float64."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jetjax import InputError, features
from jetjax._compile import target_platform
from tests import oracles
from tests.compiling import jit_optimized
from tests.toys import concatenate_jets, make_edge_case_jets, make_toy_jets


def compute_expected_matrix(jets, other_jets):
    rows, columns = map(oracles.get_unpadded_momenta, (jets, other_jets))
    return np.array([[oracles.compute_spectral_emd(x, y) for y in columns] for x in rows])


@pytest.mark.parametrize("platform", ["cpu", "reference"])
def test_matrix_matches_definition(x64, platform):
    jets = concatenate_jets(make_toy_jets(4, dtype=float), make_edge_case_jets(dtype=float))
    other_jets = make_toy_jets(3, slots=70, seed=1, dtype=float)
    with target_platform(platform):
        actual = features.spectral_emd_matrix(jets, other_jets)
    assert_allclose(actual, compute_expected_matrix(jets, other_jets), rtol=1e-9)


@pytest.mark.slow
def test_float32_is_accurate_for_long_jets():
    jets = make_toy_jets(2, slots=1000)
    actual = jit_optimized(features.spectral_emd)(jets[0], jets)
    assert_allclose(actual, compute_expected_matrix(jets[:1], jets)[0], rtol=1e-4)


def test_matrix_of_several_tiles_is_symmetric_with_a_zero_diagonal():
    jets = make_toy_jets(67, slots=8)
    actual = np.asarray(features.spectral_emd_matrix(jets))
    assert_array_equal(actual, actual.T)
    assert_allclose(actual, compute_expected_matrix(jets, jets), rtol=1e-3)


def test_batch_shapes_broadcast_and_non_finite_momenta_give_nan():
    jets = make_toy_jets(3)
    expected = compute_expected_matrix(jets, jets)
    jets.p4[2, 0, 2] = expected[2] = expected[:, 2] = np.nan
    assert_allclose(features.spectral_emd(jets[:, None], jets), expected, rtol=1e-4)
    with pytest.raises(InputError, match=r"\(3,\).*\(2,\).*spectral_emd_matrix"):
        features.spectral_emd(jets, jets[:2])


@pytest.mark.slow
def test_matrix_gradient_matches_finite_differences(x64, monkeypatch):
    monkeypatch.setattr("jetjax._kernels.pair_blocks._CPU_BLOCK_PAIRS", 4 * 9**2)  # 4 per batch
    jets = make_toy_jets(3, slots=9, dtype=float)
    step = np.random.default_rng(0).normal(size=(3, *jets.mask.shape))

    @jax.jit
    def sum_distances(size):
        return features.spectral_emd_matrix(jets.shifted(*(size * step))).sum()

    expected = (sum_distances(1e-7) - sum_distances(-1e-7)) / 2e-7
    assert_allclose(jax.jit(jax.grad(sum_distances))(0.0), expected, rtol=1e-5)
