"""Each CPU implementation, compiled with full optimization, against its reference."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jetjax import Jets, features, nets
from jetjax._compile import target_platform
from jetjax._kernels import layout, loops
from jetjax._kernels.blocks import map_sorted_blocks
from jetjax._kernels.pair_search import find_best_pairs
from jetjax._kernels.pair_search.filters import Filters
from jetjax._kernels.points import Points
from jetjax._kernels.triple_sums import sum_pairs_and_triples
from tests.compiling import jit_optimized
from tests.toys import concatenate_jets, make_edge_case_jets, make_toy_jets, shuffle_constituents

JETS = shuffle_constituents(
    concatenate_jets(make_toy_jets(6, slots=21), make_edge_case_jets(21)[:3])
)[0]


def draw_noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def run_cpu_and_reference(function, *arguments):
    on_cpu = jit_optimized(lambda *x: function(*x))(*arguments)
    with target_platform("reference"):
        return on_cpu, jax.jit(lambda *x: function(*x))(*arguments)


def attach_gradient(function):
    def compute_value_and_gradient(*arguments):
        values, pullback = jax.vjp(function, *arguments)
        return values, pullback(jax.tree.map(jnp.cos, values))

    return compute_value_and_gradient


def assert_implementations_agree(function, *arguments, **tolerances):
    jax.tree.map(
        partial(assert_allclose, **tolerances), *run_cpu_and_reference(function, *arguments)
    )


def test_cpu_clustering_equals_reference():
    on_cpu, reference = run_cpu_and_reference(
        partial(features.cluster, algorithm="antikt", radius=0.3), JETS
    )
    assert_array_equal(on_cpu[:2], reference[:2])
    assert_allclose(on_cpu.distance, reference.distance, rtol=1e-3)


def test_cpu_constituent_sums_equal_reference():
    def compute_sums(jets):
        return features.nbody_basis(jets, 4), features.telescoping(jets)

    assert_implementations_agree(compute_sums, JETS, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (400, 300)])
def test_single_kernel_takes_any_shape(shape):
    """XLA drops arguments that a tiny shape leaves unread, and shares a large one among threads."""
    jets = make_toy_jets(shape[0], slots=max(24, shape[1])).map_constituents(
        lambda x: x[:, : shape[1]]
    )
    tau = jit_optimized(partial(features.nsubjettiness, n=1, beta=2.0, norm="scalar_pt"))(jets)
    assert_allclose(tau, features.angularity(jets, 1.0, 2.0), rtol=1e-3, atol=1e-8)


@pytest.mark.parametrize("splittings", [31, 32])
def test_lund_equals_reference_on_both_sides_of_the_prefix_length(splittings):
    """On a spiral, each soft particle is nearer to the hard one than to any that is left."""
    index = np.arange(80)
    angle, pt = 0.8**index * (index < splittings), np.where(index == splittings, 500.0, 1.0)
    jets = Jets.from_ptetaphim(pt, angle * np.cos(2.4 * index), angle * np.sin(2.4 * index))
    on_cpu, reference = run_cpu_and_reference(features.lund, jets.where(index <= splittings))
    assert on_cpu.mask.sum() == splittings
    assert_allclose(on_cpu, reference, rtol=1e-3)


@pytest.mark.slow
def test_cpu_triple_sums_and_gradients_equal_reference():
    def compute_sums(points, beta):
        return sum_pairs_and_triples(points, JETS.mask, beta, (1, 2, 3))

    points = Points.from_p4(JETS.p4 / 300)
    assert_implementations_agree(
        attach_gradient(compute_sums), points, np.float32(1.5), rtol=1e-4, atol=1e-6
    )


def test_cpu_pair_search_equals_reference():
    filters = Filters(
        draw_noise(2, 3, 6, 40), draw_noise(6, 40), draw_noise(40, 6).T, draw_noise(40)
    )
    particles = draw_noise(9, 21, 3)

    def compute_scores(particles):
        """Compare scores and not indices, since pairs tie where all of a filter's units are 0."""
        indices = find_best_pairs(filters, particles, JETS.mask, k=3)
        outputs = filters(
            *(layout.gather_filter_inputs(particles, indices[..., n]) for n in (0, 1))
        )
        return jnp.where(indices[..., 0] < 0, -np.inf, outputs)

    on_cpu, reference = run_cpu_and_reference(compute_scores, particles)
    assert_allclose(on_cpu, reference, atol=1e-4)
    assert np.isfinite(reference[..., 0]).sum(axis=1).tolist() == [3] * 6 + [0, 0, 1]


@pytest.mark.parametrize("pool", [False, True])
def test_cpu_convolution_and_gradients_equal_reference(pool):
    convolve = attach_gradient(partial(nets.convolve, pool=pool))
    assert_implementations_agree(
        convolve, draw_noise(9, 8, 2, 8), draw_noise(4, 4, 8, 3) / 10, atol=1e-3
    )


def test_cpu_copies_and_gathers_equal_reference():
    def rearrange_momenta(p4):
        indices = np.array([[3, 0], [20, 7]])
        return (
            layout.transpose_momenta(p4),
            layout.gather_filter_inputs(p4, np.tile(indices, (9, 1, 1))),
            layout.gather_pairs(p4, indices, JETS.mask[:, :2], 0),
            layout.materialize_stack(p4, 2 * p4),
        )

    assert_implementations_agree(attach_gradient(rearrange_momenta), JETS.p4, atol=1e-5)


def test_sorted_blocks_preserve_the_input_order():
    def double_values(values):
        return 2 * values, jnp.full(len(values), len(values))

    sizes = jnp.array(np.random.default_rng(0).permutation(20))
    doubled, block_sizes = map_sorted_blocks(double_values, 3, sizes, sizes)
    assert_array_equal([doubled, block_sizes], [2 * sizes, [3] * 20])


def test_differentiable_loop_stops_and_has_a_gradient():
    def add_until_limit(x, limits):
        def step(state):
            return jnp.where(state < limits, state + x, state)

        return loops.repeat_differentiably(
            lambda state: state < limits, step, jnp.zeros_like(limits)
        )

    limits = np.array([0, 7, 123, np.inf], np.float32)
    steps = jax.jit(jax.jacrev(add_until_limit))(1.0, limits)
    assert steps.tolist() == [0, 7, 123, loops.MAX_STEPS]


def test_lowering_platform_selects_the_implementation():
    def compute_features(jets):
        images = features.image(jets, 9)[..., None].transpose(1, 2, 0, 3)
        return (
            nets.convolve(images, draw_noise(4, 4, 1, 2)),
            features.d2(jets),
            features.pairs(jets),
        )

    traced = jax.jit(compute_features).trace(JETS)
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("stablehlo.convolution" in text) == (platform != "cpu")
        assert ("optimization_barrier" in text) == (platform == "cpu")
