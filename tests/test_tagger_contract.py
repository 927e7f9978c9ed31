"""The invariances of every named tagger. They hold for any weights, so none is trained."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jetjax
from jetjax import features
from jetjax._compile import target_platform
from jetjax.taggers import TAGGERS
from jetjax.taggers.model import Model
from tests import contract
from tests.small_taggers import (
    SMALL_OPTIONS,
    make_untrained_tagger,
    mark_variants_release,
    mark_variants_slow,
)
from tests.toys import make_toy_jets

# Their inputs include the azimuth of the jet or of a vertex.
AZIMUTH_DEPENDENT = ("2pcnn", "2pcnn-full", "tjet", "transformer")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", mark_variants_release(x for x in TAGGERS if not x.startswith("cnn"))
)
def test_logit_satisfies_the_feature_contract(x64, name):
    gradient = contract.assert_contract(
        make_untrained_tagger(name).logit, turns=name not in AZIMUTH_DEPENDENT
    )
    assert (abs(gradient[:3]).max(axis=2) > 0).all()
    assert gradient[3].any() == (name in ("2pcnn-full", "transformer"))


@pytest.mark.slow
@pytest.mark.parametrize("name", mark_variants_release(["cnn", "cnn1"]))
def test_image_tagger_has_the_angular_gradient_of_the_smoothed_image(x64, name):
    tagger = make_untrained_tagger(name)
    jets = contract.make_contract_jets()

    def linearize_logit(shifted_jets):
        def compute_smoothed_image(jets):
            return features.image(
                jets, SMALL_OPTIONS[name]["pixels"], 0.8, name == "cnn1", smoothing=1.0
            )

        # Linearized, because equal pixels of the exact image lie where the net has no derivative.
        inputs = tagger.features(jets)
        tangents = {
            "image": compute_smoothed_image(shifted_jets) - compute_smoothed_image(jets),
            "mass": shifted_jets.mass - jets.mass,
        }
        outputs = jax.jvp(tagger.model, (inputs,), (tangents,))[1]
        return outputs[:, 1] - outputs[:, 0]

    gradient = contract.assert_contract(tagger.logit, smooth=linearize_logit)
    assert (abs(gradient[:3]).max(axis=2) > 0).all()


@pytest.mark.parametrize("name", mark_variants_slow(TAGGERS))
def test_forward_mode_works_on_an_unbatched_jet(name):
    jet = make_toy_jets(1)[0]
    tagger = make_untrained_tagger(name)
    jacobian = jax.jacfwd(lambda p4: tagger(replace(jet, p4=p4)))
    assert jax.eval_shape(jacobian, jet.p4).shape == jet.p4.shape


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_microbatched_scoring_equals_unsliced_scoring(x64, monkeypatch, platform):
    monkeypatch.setattr("jetjax._kernels.blocks.estimate_max_batch_size", lambda *_: 16)
    jets = make_toy_jets(50, slots=60, dtype=float)
    tagger = make_untrained_tagger("pfn")
    assert jets.multiplicity.min() < 48 < jets.multiplicity.max()

    def compute_value_and_gradient(logit):
        values, pullback = jax.vjp(lambda p4: logit(replace(jets, p4=p4)), jets.p4)
        return logit(jets), values, pullback(np.arange(50.0))[0]

    with target_platform(platform):
        sliced, unsliced = (
            jax.jit(compute_value_and_gradient, static_argnums=0)(logit)
            for logit in (tagger.logit, lambda jets: tagger.task.logit(tagger.model(jets)))
        )
    for actual, expected in zip(sliced, unsliced, strict=True):
        assert_allclose(actual, expected, atol=1e-10 * abs(expected).max())


def test_efn_is_infrared_and_collinear_safe():
    jets = make_toy_jets(8)
    split = jets.p4.copy()
    split[:, -1] = 0.3 * jets.p4[:, 0]
    split[:, 0] = 0.7 * jets.p4[:, 0]
    soft = jets.p4.copy()
    soft[:, -1] = 1e-7 * jets.shifted(0, 0.5, 0.5).p4[:, 0]
    for name, is_safe in (("efn", True), ("pfn", False)):
        logit = make_untrained_tagger(name).logit
        for changed in (split, soft):
            change = abs(logit(jetjax.Jets.from_p4(changed)) - logit(jetjax.Jets.from_p4(jets.p4)))
            assert (change.max() < 1e-5) == is_safe


@pytest.mark.parametrize("name", ["transformer", "lgatr"])
def test_attention_over_all_constituents_rejects_very_long_jets(name):
    with pytest.raises(jetjax.InputError, match=rf"padded to 4097 .* {name} is 4096"):
        jetjax.named_tagger(name).features(make_toy_jets(1, slots=4097))


def test_2pcnn_full_error_names_the_missing_fields():
    with pytest.raises(jetjax.InputError, match=r"2pcnn-full needs .* charge and vertex"):
        make_untrained_tagger("2pcnn-full")(jetjax.Jets.from_p4([[3.0, 4, 0, 5]]))


def test_published_transformer_has_about_two_million_parameters():
    model = nnx.eval_shape(lambda: Model(jetjax.named_tagger("transformer", size="published")))
    assert_allclose(model.count_parameters(), 2.14e6, rtol=0.02)
