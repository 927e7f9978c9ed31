"""Every named tagger learns with its default optimizer."""

import numpy as np
import pytest

import jetjax
from jetjax.taggers import TAGGERS
from jetjax.taggers.model import Model
from jetjax.taggers.preprocessing import fit_scaling, precompute_features
from jetjax.training.dispatch import Dispatcher
from jetjax.training.steps import build_algorithm
from tests.dispatches import iterate_dispatches
from tests.small_taggers import define_small_tagger
from tests.toys import make_toy_jets

STEPS_PER_CALL = 10
BATCH_SIZE = 16
LEARNING_OPTIONS = {
    "nbody": {"m": 2},
    "particlenet": {"convolutions": [[32, 32]], "hidden": [32]},
    "part": {"widths": [32]},
}


@pytest.mark.release
@pytest.mark.parametrize("name", TAGGERS)
def test_loss_on_unseen_jets_falls_below_chance_level(name):
    tagger = define_small_tagger(name, **LEARNING_OPTIONS.get(name, {}))
    jet_count = 8 * STEPS_PER_CALL * BATCH_SIZE
    labels = np.arange(jet_count) % 2
    sample = jetjax.Sample(make_toy_jets(jet_count, slots=12, prongs=1 + 2 * labels), labels)
    rows = np.arange(jet_count)
    features = precompute_features(tagger.features, sample, rows)
    scaling = fit_scaling(tagger.features, sample, rows, features) if tagger.standardize else ()
    optimizer = tagger.optimizer(tagger.learning_rate)
    algorithm = build_algorithm(Model(tagger, scaling), optimizer, BATCH_SIZE)
    dispatcher = Dispatcher(algorithm)
    state = dispatcher.replicate_state(algorithm.init())
    # Each jet is used once, so the training loss is that of unseen jets.
    for batches, step_count in iterate_dispatches(sample, BATCH_SIZE, STEPS_PER_CALL, features):
        state, loss = dispatcher.train(state, batches, step_count)
    assert loss / batches.is_real.sum() < 0.6
