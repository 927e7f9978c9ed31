"""Layers against reference implementations, and the sizes of the published nets."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jetjax
from jetjax import nets
from jetjax.taggers.model import Model
from jetjax.tasks import MulticlassClassification
from tests.compiling import jit_optimized


def assert_trees_close(actual, expected, **tolerances):
    jax.tree.map(lambda a, b: assert_allclose(a, b, **tolerances), actual, expected)


@pytest.mark.parametrize(
    ("pixels", "size", "channels", "pool"),
    [(19, 8, 1, True), (11, 4, 1, False), (14, 4, 16, True), (9, 4, 16, False), (8, 3, 16, True)],
)
def test_convolution_equals_lax_conv(pixels, size, channels, pool):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(pixels, pixels + 1, 3, channels)).astype(np.float32)
    kernel = rng.normal(size=(size, size, channels, 5)).astype(np.float32) / size / channels**0.5

    def convolve_with_lax(images, kernel, pool):
        outputs = jax.lax.conv(
            images.transpose(2, 3, 0, 1), kernel.transpose(3, 2, 0, 1), (1, 1), "VALID"
        ).transpose(2, 3, 0, 1)
        if not pool:
            return outputs
        window = (2, 2, 1, 1)
        return jax.lax.reduce_window(outputs, -jnp.inf, jax.lax.max, window, window, "VALID")

    def compute_value_and_gradients(convolve, images, kernel):
        values, pullback = jax.vjp(lambda *x: convolve(*x, pool), images, kernel)
        return values, pullback(jnp.sin(values))

    actual = jit_optimized(partial(compute_value_and_gradients, nets.convolve))(images, kernel)
    expected = jax.jit(partial(compute_value_and_gradients, convolve_with_lax))(images, kernel)
    assert_trees_close(actual, expected, atol=2e-3, rtol=1e-3)
    assert_allclose(actual[0], expected[0], atol=2e-4)


@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        ("cnn", {"radius": 1.5, "mass": False}, 209_474),
        ("cnn1", {"radius": 1.5, "mass": False}, 609_666),
        ("2pcnn", {}, 40_154),
        ("tjet", {"radius": 0.8}, 64 * 128 + 129 * 2),
    ],
)
def test_parameter_counts_match_the_papers(name, options, count):
    model = nnx.eval_shape(lambda: Model(jetjax.named_tagger(name, **options)))
    assert model.count_parameters() == count


def apply_reference_filters(layer, particles, mask):
    """Apply every filter to every pair, and then `top_k`."""
    i, j = np.triu_indices(mask.shape[1], 1)
    pairs = jnp.concatenate([particles[:, i], particles[:, j]], axis=-1)
    hidden = nnx.relu(jnp.einsum("bpi,fih->bfph", pairs, layer.w1[...]) + layer.b1[None, :, None])
    outputs = nnx.relu(jnp.einsum("bfph,fh->bfp", hidden, layer.w2[..., 0]) + layer.b2[None])
    outputs = jnp.where((mask[:, i] & mask[:, j])[:, None], outputs, 0)
    return jax.lax.top_k(outputs, layer.k)[0].swapaxes(1, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("inputs", "filters", "k"), [(3, 64, 4), (7, 5, 7)])
def test_pair_filters_equal_the_reference_implementation(inputs, filters, k):
    rng = np.random.default_rng(0)
    particles = rng.normal(size=(11, 27, inputs)).astype(np.float32)
    mask = np.arange(27) < np.array([0, 1, 2, 3, 4, 5, 9, 16, 26, 27, 27])[:, None]
    mask[-1] = rng.random(27) < 0.5
    layer = nets.PairFilters(inputs, filters, k=k, rngs=nnx.Rngs(0))
    layer.w2[...] = jnp.asarray(rng.normal(0, 0.3, layer.w2.shape), jnp.float32)
    weights = rng.normal(size=(11, k, filters)).astype(np.float32)
    graph, state = nnx.split(layer)

    def compute_gradients_and_value(apply_filters, jit):
        def sum_outputs(state, particles):
            outputs = apply_filters(nnx.merge(graph, state), particles, mask)
            return (outputs * weights).sum(), outputs

        return jit(jax.grad(sum_outputs, argnums=(0, 1), has_aux=True))(state, particles)

    actual = compute_gradients_and_value(lambda layer, *x: layer(*x).outputs, jit_optimized)
    assert (actual[1] > 0).mean() > 0.4
    assert_trees_close(
        actual, compute_gradients_and_value(apply_reference_filters, jax.jit), atol=1e-4, rtol=1e-4
    )


def test_tied_pairs_are_selected_without_duplicates():
    layer = nets.PairFilters(3, 8, rngs=nnx.Rngs(0))
    indices = np.asarray(
        nnx.jit(lambda x: x(jnp.ones((1, 13, 3)), jnp.ones((1, 13), bool)))(layer)[1]
    )
    assert (indices[..., 0] >= 0).all()
    assert (indices[..., 0] < indices[..., 1]).all()
    assert [len(np.unique(x, axis=0)) for x in indices[0].swapaxes(0, 1)] == [4] * 8


def test_pair_filter_gradient_needs_under_128_mib_for_300_constituents():
    graph, state = nnx.split(nets.PairFilters(3, rngs=nnx.Rngs(0)))
    step = jax.jit(jax.grad(lambda state, *x: nnx.merge(graph, state)(*x).outputs.sum()))
    compiled = step.lower(state, jnp.ones((80, 300, 3)), jnp.ones((80, 300), bool)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**27


def test_dropout_has_its_rate_preserves_the_mean_and_is_uncorrelated():
    dropout = nets.Dropout(0.2, rngs=nnx.Rngs(0))
    first, second = (np.asarray(dropout(jnp.ones((500, 300)))) for _ in range(2))
    assert_allclose([(first == 0).mean(), first.mean()], [0.2, 1], atol=0.005)
    for other in (second, np.roll(first, 1, axis=0), np.roll(first, 1, axis=1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01


def test_deterministic_view_disables_dropout():
    net = nets.DenseNet(3, [64], dropout=[0.5], rngs=nnx.Rngs(0))
    inputs = jnp.ones((4, 3))
    expected = net.layers[1](nnx.relu(net.layers[0](inputs)))
    view = nnx.view(net, deterministic=True)
    assert_allclose(view(inputs), expected, rtol=1e-6)
    assert not np.allclose(net(inputs), expected)
    assert not np.allclose(nnx.view(view, deterministic=False)(inputs), expected)


def test_compiled_initialization_equals_the_constructor():
    arguments = (
        jetjax.named_tagger("2pcnn"),
        (),
        5,
        MulticlassClassification(classes=("a", "b", "c")),
    )
    actual = Model.initialize_compiled(*arguments).get_weights()
    assert_trees_close(actual, Model(*arguments).get_weights(), atol=1e-5)
