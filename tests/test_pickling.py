"""Features and taggers survive the standard `pickle`, and work in a spawned process."""

import multiprocessing
import operator
import pickle
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jetjax
from jetjax import features
from jetjax.taggers import TAGGERS
from jetjax.taggers.model import Model
from tests.small_taggers import define_small_tagger, make_untrained_tagger
from tests.toys import SIMPLE_TAGGER, make_toy_jets, make_toy_sample


def copy_through_pickle(value):
    return pickle.loads(pickle.dumps(value))


def test_public_features_pickle_by_reference():
    for name in set(features.__all__) - {"Order"}:
        assert copy_through_pickle(getattr(features, name)) is getattr(features, name), name


@pytest.mark.parametrize("name", TAGGERS)
def test_unpickled_named_tagger_builds_a_model_that_pickles(name):
    definition = copy_through_pickle(define_small_tagger(name))
    assert (definition.name, definition.options) == (name, define_small_tagger(name).options)
    model = Model.create_abstract(definition)
    model.load_weights({key: np.ones(x.shape, x.dtype) for key, x in model.get_variables().items()})
    tagger = copy_through_pickle(jetjax.TrainedTagger(model))
    assert tagger.model.count_parameters() == model.count_parameters()
    assert jax.eval_shape(tagger.plain_logit, make_toy_jets(2)).shape == (2,)


@pytest.mark.slow
def test_features_and_taggers_give_the_same_values_in_a_spawned_process(simple_run, tmp_path):
    background = make_toy_sample(4000, seed=1)[::2].replace(
        classes=("qcd", "top"), detectors=["cms"]
    )
    calibrated = jetjax.calibrate(simple_run, background, tmp_path, mistag=0.3, flat_in="jet_mass")
    functions = [
        partial(features.angularity, kappa=1.0, beta=1.0),
        jetjax.named_tagger("efp", degree=1).features,
        make_untrained_tagger("efn"),
        simple_run.tagger.logit,
        calibrated.tagger,
    ]
    jets = make_toy_jets(4)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        for function in functions:
            actual = executor.submit(operator.call, function, jets).result()
            assert_allclose(actual, function(jets), rtol=1e-5, atol=1e-6)
        # This definition's net is a lambda.
        loaded = executor.submit(jetjax.load_tagger, simple_run.folder, SIMPLE_TAGGER).result()
    assert_allclose(loaded(jets), simple_run.tagger(jets), rtol=1e-5)
