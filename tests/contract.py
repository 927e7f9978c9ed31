"""The contract of every feature and tagger, tested with one or two compilations each."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from tests.toys import (
    concatenate_jets,
    corrupt_padding,
    make_edge_case_jets,
    make_toy_jets,
    shuffle_constituents,
)

TOY_JET_COUNT = 6
STEP = 1e-8  # small, because each of a net's many ReLUs is a point of non-differentiability


def make_contract_jets():
    return concatenate_jets(
        make_toy_jets(TOY_JET_COUNT, dtype=float), make_edge_case_jets(dtype=float)
    )


def rotate_jets(jets, angle):
    """Rotate the momenta and the vertices about the beam axis."""
    transverse = (jets.vertex[..., 0] + 1j * jets.vertex[..., 1]) * np.exp(1j * angle)
    vertex = np.stack([transverse.real, transverse.imag, jets.vertex[..., 2]], axis=-1)
    return replace(jets.shifted(phi=angle), vertex=vertex)


def assert_contract(function, turns=True, smooth=None):
    """Assert, in float64, that `function` has correct gradients and the required invariances.

    Args:
        turns: whether `function` is invariant under rotations about the beam axis.
        smooth: the function whose gradient in angle `function` reports, if not its own.

    Returns:
        The gradient in ln pT, rapidity, azimuth and vertex position, for the toy jets.
    """
    jets = make_contract_jets()
    shape = jax.eval_shape(function, jets).shape
    weights = np.random.default_rng(1).normal(size=shape)

    def make_objective(function):
        def compute_weighted_sum(shifts, jets):
            shifted_jets = jets.shifted(*shifts[:3])
            # Restore the arbitrary values in the padding, which `shifted` sets to zero.
            p4 = jnp.where(jets.mask[..., None], shifted_jets.p4, jets.p4)
            values = function(replace(jets, p4=p4, vertex=jets.vertex + shifts[3, ..., None]))
            return (values * weights).sum(), values

        return compute_weighted_sum

    compute_gradient_and_values = jax.jit(jax.grad(make_objective(function), has_aux=True))
    zero_shifts = np.zeros((4, *jets.mask.shape))
    gradient, values = map(np.asarray, compute_gradient_and_values(zero_shifts, jets))
    assert values.dtype == np.float64
    assert np.isfinite(values).all()
    assert np.isfinite(gradient).all()

    junk_gradient, junk_values = map(
        np.asarray, compute_gradient_and_values(zero_shifts, corrupt_padding(jets))
    )
    assert_array_equal(junk_values, values)
    assert_array_equal(junk_gradient, gradient)
    assert_array_equal(junk_gradient[:, ~jets.mask], 0)

    def assert_values_unchanged(actual):
        assert_allclose(actual[:TOY_JET_COUNT], values[:TOY_JET_COUNT], rtol=1e-7, atol=1e-8)

    assert_values_unchanged(
        compute_gradient_and_values(zero_shifts, shuffle_constituents(jets)[0])[1]
    )
    if turns:
        assert_values_unchanged(
            compute_gradient_and_values(zero_shifts, rotate_jets(jets, np.pi - jets.phi[:, None]))[
                1
            ]
        )
    longer_jets = jax.tree.map(
        lambda x: np.concatenate([x, np.zeros_like(x[:, :13])], axis=1), jets
    )
    assert_values_unchanged(jax.jit(jax.vmap(function))(longer_jets[:TOY_JET_COUNT]))

    def compute_values(shifts):
        return compute_gradient_and_values(shifts, jets)[1]

    compute_angular_values = compute_values
    if smooth:
        compute_smooth_values = jax.jit(
            lambda shifts, jets: make_objective(smooth)(shifts, jets)[1]
        )
        compute_angular_values = partial(compute_smooth_values, jets=jets)
    for coordinate in range(4):
        step = zero_shifts.copy()
        step[coordinate] = np.random.default_rng(coordinate).normal(size=jets.mask.shape) * STEP
        evaluate = compute_angular_values if coordinate in (1, 2) else compute_values
        difference = (evaluate(step) - evaluate(-step)) / 2 * weights
        expected = np.asarray(difference).reshape(len(jets), -1).sum(axis=1)[:TOY_JET_COUNT] / STEP
        actual = (gradient * step).sum(axis=(0, 2))[:TOY_JET_COUNT] / STEP
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-5 * abs(values[:TOY_JET_COUNT]).max())
    return gradient[:, :TOY_JET_COUNT]
