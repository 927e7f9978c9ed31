"""A model on a bucketed batch, against the same model on the padded batch."""

from dataclasses import replace
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, Tagger, Tuning, nets
from jetjax._compile import target_platform
from tests.small_taggers import SMALL_OPTIONS
from tests.toys import SIMPLE_TAGGER, make_toy_jets, make_toy_sample

SIZES = np.array([3, 9, 0, 2, 7, 4])  # the third row is padding
BUCKETS = (4, 4), (2, 10)
OPTIONS = SMALL_OPTIONS | {"part": SMALL_OPTIONS["part"] | {"layers": 2, "pair_widths": [4, 3]}}


def make_batch(dtype=np.float32):
    return make_toy_jets(6, slots=20, dtype=dtype).where(np.arange(20) < SIZES[:, None])


class MeanNet(nnx.Module):
    """A custom net that does not accept buckets, and is NaN for an empty jet."""

    def __init__(self, use_batch_norm, rngs):
        self.layer = nnx.Linear(4, 8, rngs=rngs)
        self.dropout = nets.Dropout(0.3, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs) if use_batch_norm else None
        self.head = nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, jets):
        mask = jets.mask[..., None]
        hidden = self.dropout(self.layer(jets.p4 / 100))
        hidden = self.norm(hidden, mask=mask) if self.norm else hidden
        return self.head((hidden * mask).sum(axis=1) / mask.sum(axis=1))


def build_small_model(name):
    if name not in ("custom", "custom-batch-norm"):
        return jetjax.build_model(name, **OPTIONS.get(name, {}))
    net = partial(MeanNet, name == "custom-batch-norm")
    return jetjax.build_model(Tagger(lambda jets: jets, net, tuning=Tuning(crop=True)))


def compute_step(model, jets, weights, platform):
    """Return the loss, its gradients, and the new batch statistics and dropout state."""
    graph, params, state = nnx.split(model, nnx.Param, ...)
    params, state = jax.tree.map(
        lambda x: np.asarray(x, float) if x.dtype == np.float32 else x, (params, state)
    )

    def compute_loss(params):
        merged = nnx.merge(graph, params, state, copy=True)
        return weights @ jnp.sin(merged(jets)).sum(axis=1), nnx.state(merged, nnx.Not(nnx.Param))

    with target_platform(platform):
        return jax.jit(jax.value_and_grad(compute_loss, has_aux=True))(params)


@pytest.mark.parametrize(
    "name",
    [
        "custom",
        "custom-batch-norm",
        pytest.param("pfn", marks=pytest.mark.slow),
        *(pytest.param(x, marks=pytest.mark.release) for x in ("transformer", "part", "lgatr")),
    ],
)
def test_buckets_and_padding_rows_change_no_loss_gradient_or_statistic(x64, name):
    model, jets = build_small_model(name), make_batch(float)
    # Dropout depends on the row index, so the padding row goes last.
    jets, weights = jets[np.array([0, 1, 3, 4, 5, 2])], np.array([1.0, 2, 3, 4, 5, 0])
    actual = compute_step(model, replace(jets, buckets=BUCKETS), weights, "cpu")
    expected = compute_step(model, jets[:5], weights[:5], "cuda")
    assert np.isfinite(expected[0][0])
    chex.assert_trees_all_close(actual, expected, rtol=1e-8, atol=1e-9)


def test_shards_give_the_outputs_and_statistics_of_the_whole_batch():
    graph, state = nnx.split(build_small_model("custom-batch-norm"))

    def apply_model(jets, row_indices, row_mask, axis_name=None):
        model = nnx.merge(graph, state, copy=True)
        rows = {"row_indices": row_indices, "row_mask": row_mask, "axis_name": axis_name}
        return model(jets, key=jax.random.key(1), **rows), model.net.norm.var[...]

    batch = make_batch(), np.arange(6), np.array([1, 1, 0, 0, 1, 1], bool)
    shards = jax.tree.map(lambda x: x.reshape(3, 2, *x.shape[1:]), batch)
    outputs, variances = jax.jit(jax.vmap(partial(apply_model, axis_name="d"), axis_name="d"))(
        *shards
    )
    expected_outputs, expected_variance = jax.jit(apply_model)(*batch)
    assert np.isfinite(outputs).all()
    assert_allclose(outputs.reshape(6, 2), expected_outputs, atol=1e-5)
    assert_allclose(variances[1], expected_variance, rtol=1e-5)


def test_jet_that_overflows_its_bucket_gives_nan():
    jets = replace(make_batch(), buckets=((5, 4), (1, 10)))
    outputs = nnx.jit(lambda model: model(jets))(build_small_model("custom"))
    assert_array_equal(np.isnan(outputs[:, 0]), SIZES == 7)


def test_dropout_masks_change_at_each_jitted_call():
    model, jets = build_small_model("custom"), replace(make_batch(), buckets=BUCKETS)
    apply_model = nnx.jit(lambda model: model(jets))
    assert not np.allclose(apply_model(model), apply_model(model))
    model.eval()
    assert_array_equal(apply_model(model), apply_model(model))


def test_microbatches_cover_each_real_row_once_at_its_bucket_length():
    jets, tuning = replace(make_batch(), buckets=((1, 2), (3, 4), (2, 10))), Tuning(2, crop=True)
    weights = np.arange(1.0, 7) * (SIZES > 0)

    def measure_rows(jets, weights):
        weights = weights / (jets.pt > 0)  # NaN for an empty jet
        return jnp.stack([weights * jets.multiplicity, weights * jets.slots], axis=1)

    def add_rows(total, jets, weights):
        return total + measure_rows(jets, weights).sum(axis=0)

    expected = weights[:, None] * np.stack([SIZES, [4, 10, 2, 4, 10, 4]], axis=1)
    arguments = jets, weights, SIZES > 0
    assert_allclose(jax.jit(partial(tuning.map, measure_rows))(*arguments), expected)
    total = jax.jit(partial(tuning.fold, add_rows, jnp.zeros(2)))(*arguments)
    assert_allclose(total, expected.sum(axis=0))


def test_build_model_standardizes_with_the_sample():
    sample = make_toy_sample(50)
    model = jetjax.build_model(SIMPLE_TAGGER, class_count=3, sample=sample)
    assert model(sample.jets).shape == (50, 3)
    inputs = model.prepare_net_inputs(sample.jets)
    assert_allclose([inputs.mean(axis=0), inputs.std(axis=0)], [[0, 0], [1, 1]], atol=1e-4)


def test_build_model_requires_a_radius_where_the_tagger_has_one():
    with pytest.raises(InputError, match="tjet requires `radius`"):
        jetjax.build_model("tjet")


def test_attention_block_equals_flax_attention():
    block = nets.AttentionBlock(8, heads=2, rngs=nnx.Rngs(0))
    particles = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)
    mask = np.arange(5) < np.array([[5], [3]])

    def apply_reference(block):
        layers = block.query, block.key, block.value
        heads = (x(block.norm(particles)).reshape(2, 5, 2, 4) for x in layers)
        attended = nnx.dot_product_attention(*heads, mask=mask[:, None, None])
        hidden = particles + block.out(attended.reshape(2, 5, 8))
        return hidden + block.narrow(nnx.relu(block.wide(block.dense_norm(hidden))))

    actual = nnx.jit(lambda x: x(particles, nets.make_attention_bias(mask), mask=mask))(block)
    assert_allclose(actual[mask], nnx.jit(apply_reference)(block)[mask], atol=1e-5)
