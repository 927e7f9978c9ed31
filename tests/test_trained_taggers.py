"""Features that return jets, gradients with respect to the weights, and loading weights."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, Tagger, TrainedTagger, Tuning, nets
from jetjax.taggers import probes
from jetjax.taggers.model import Model
from jetjax.taggers.preprocessing import precompute_features
from jetjax.tasks import BinaryClassification, MulticlassClassification
from jetjax.training.batches import BatchLoader
from tests.toys import SIMPLE_TAGGER, make_toy_jets, make_toy_sample


class MassNet(nnx.Module):
    """A linear layer on the mass and pT of its input jets."""

    def __init__(self, rngs):
        self.head = nnx.Linear(2, 2, rngs=rngs)

    def __call__(self, jets):
        return self.head(jnp.stack([jets.mass / 50, jets.pt / 500], axis=-1))


def halve_momenta(jets):
    """Return jets of the same padded length. Like grooming, this is not idempotent."""
    return replace(jets, p4=jets.p4 / 2)


def halve_first_momenta(jets):
    """Return jets of a fixed padded length, which training precomputes."""
    return halve_momenta(jets.map_constituents(lambda x: x[:, :4]))


def compute_net_logits(net, inputs):
    outputs = net(inputs)
    return outputs[:, 1] - outputs[:, 0]


@pytest.mark.parametrize("tuning", [Tuning(), Tuning(2), Tuning(2, crop=True)])
def test_scoring_applies_features_that_return_jets_once(tuning):
    tagger = TrainedTagger(Model(Tagger(halve_momenta, MassNet, tuning=tuning)))
    jets = make_toy_jets(4)
    expected = compute_net_logits(tagger.net, halve_momenta(jets))
    assert_allclose(tagger.logit(jets), expected, atol=1e-4)
    assert_allclose(tagger.plain_logit(jets), expected, atol=1e-4)


@pytest.mark.parametrize("features", [halve_momenta, halve_first_momenta])
def test_training_applies_features_that_return_jets_once(features):
    sample = make_toy_sample(4)
    rows = np.arange(4)
    model = Model(Tagger(features, MassNet))
    loader = BatchLoader(sample, 4, features=precompute_features(features, sample, rows))
    ((batch, _),) = loader.iterate(seed=0)
    assert_allclose(model(batch.jets), model.net(features(sample.jets))[batch.rows], atol=1e-4)


@pytest.mark.parametrize(
    ("features", "training_passes"), [(halve_momenta, 1), (halve_first_momenta, 2)]
)
def test_probe_with_repeated_features_yields_the_tagger_as_trained(features, training_passes):
    tagger = TrainedTagger(Model(Tagger(features, MassNet)))
    probe = make_toy_sample(4)
    once = features(probe.jets)
    twice = features(once)
    stored_logits = compute_net_logits(tagger.net, twice)
    verified = probes.verify_tagger(
        tagger, probe, {"scores": probes.flatten_to_rows(stored_logits)}
    )
    expected = compute_net_logits(tagger.net, once if training_passes == 1 else twice)
    assert_allclose(verified.logit(probe.jets), expected, atol=1e-4)
    with pytest.raises(InputError, match="trained with other code"):
        probes.verify_tagger(tagger, probe, {"scores": probes.flatten_to_rows(stored_logits + 1)})


@pytest.mark.parametrize(
    ("crop", "task"),
    [(True, BinaryClassification()), (False, MulticlassClassification(("a", "b", "c")))],
)
def test_microbatched_gradient_in_weights_matches_finite_differences(x64, crop, task):
    definition = replace(SIMPLE_TAGGER, tuning=Tuning(2, crop=crop))
    graph, params, other_state = nnx.split(Model(definition, task=task), nnx.Param, ...)
    params = jax.tree.map(lambda x: np.asarray(x, float), params)
    jets = make_toy_jets(5, dtype=float)
    rng = np.random.default_rng(0)
    direction = jax.tree.map(lambda x: rng.normal(size=x.shape), params)

    @jax.jit
    def sum_logits(step, momentum_scale):
        shifted = jax.tree.map(lambda x, dx: x + step * dx, params, direction)
        tagger = TrainedTagger(nnx.merge(graph, shifted, other_state, copy=True))
        return tagger.logit(replace(jets, p4=jets.p4 * momentum_scale)).sum()

    weight_slope = (sum_logits(1e-6, 1.0) - sum_logits(-1e-6, 1.0)) / 2e-6
    momentum_slope = (sum_logits(0.0, 1 + 1e-6) - sum_logits(0.0, 1 - 1e-6)) / 2e-6
    assert abs(weight_slope) > 1
    assert_allclose(jax.grad(sum_logits)(0.0, 1.0), weight_slope, rtol=1e-6)
    gradients = jax.grad(sum_logits, argnums=(0, 1))(0.0, 1.0)
    assert_allclose(gradients, [weight_slope, momentum_slope], rtol=1e-6)


def test_load_weights_fills_an_abstract_model():
    source = Model(SIMPLE_TAGGER, seed=1)
    model = Model.create_abstract(SIMPLE_TAGGER)
    model.load_weights(source.get_weights())
    assert_array_equal(model(make_toy_jets(3)), source(make_toy_jets(3)))


def test_load_weights_leaves_skipped_variables_unchanged():
    source = Model(SIMPLE_TAGGER, seed=1, task=MulticlassClassification(("a", "b", "c")))
    model = Model(SIMPLE_TAGGER)
    output_kernel = model.net.layers[1].kernel[...]
    model.load_weights(source.get_weights(), skip_prefix="net-layers-1-")
    assert_array_equal(model.net.layers[0].kernel[...], source.net.layers[0].kernel[...])
    assert_array_equal(model.net.layers[1].kernel[...], output_kernel)


@pytest.mark.parametrize(
    ("widths", "message"),
    [
        ([4], r"net-layers-0-bias has shape \(4,\), but the tagger expects \(8,\)"),
        ([8, 2], "include net-layers-2-bias"),
    ],
)
def test_load_weights_rejects_another_architecture(widths, message):
    source = Model(
        jetjax.Tagger(SIMPLE_TAGGER.features, nets.DenseNet(2, widths, rngs=nnx.Rngs(0)))
    )
    with pytest.raises(InputError, match=message):
        Model.create_abstract(SIMPLE_TAGGER).load_weights(source.get_weights())


def test_load_weights_rejects_missing_keys():
    with pytest.raises(InputError, match=r"lack net-layers-0-bias, of shape \(8,\)"):
        Model.create_abstract(SIMPLE_TAGGER).load_weights({})
