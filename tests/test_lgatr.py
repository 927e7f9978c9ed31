"""L-GATr-slim against its authors' package, and its Lorentz invariance."""

import json
from dataclasses import replace

import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy.linalg import expm

import jetjax
from jetjax.taggers.lgatr import SIZES
from jetjax.taggers.model import Model
from tests.lgatr_weights import CASES, FIXTURE, convert_weights, make_seeded_weights
from tests.toys import make_toy_jets


def load_seeded_model(case, **options):
    model = Model.create_abstract(jetjax.named_tagger("lgatr", **CASES[case] | options))
    with np.load(FIXTURE) as fixture:
        weights = make_seeded_weights(json.loads(str(fixture[f"{case}_shapes"])))
    model.load_weights(convert_weights(weights, heads=SIZES[CASES[case]["size"]][2]))
    return model


compute_logits = nnx.jit(lambda model, jets: model(jets))


@pytest.mark.parametrize("case", CASES)
def test_float32_logits_equal_the_float64_logits_of_the_package_up_to_several_tev(case):
    with np.load(FIXTURE) as fixture:
        jets, expected = jetjax.Jets.from_p4(fixture["p4"]), fixture[case]
    assert jets.pt.max() > 4000
    assert expected.std(axis=0).min() > 0.01
    actual = compute_logits(load_seeded_model(case), jets)
    assert actual.dtype == np.float32
    # In float32, the package itself is off by up to 0.016 on these jets.
    assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("spurions", [False, True])
def test_logits_are_lorentz_invariant_only_without_spurions(x64, spurions):
    jets = make_toy_jets(32, dtype=float)
    generators = np.random.default_rng(0).normal(0, 0.5, (len(jets), 4, 4))
    transformations = expm((generators - generators.mT) @ np.diag([-1.0, -1, -1, 1]))
    transformed = replace(jets, p4=jets.p4 @ transformations.mT)
    assert abs(np.log(transformed.pt / jets.pt)).max() > 1
    model = load_seeded_model("invariant", spurions=spurions)
    change = float(abs(compute_logits(model, transformed) - compute_logits(model, jets)).max())
    assert (change > 0.01) if spurions else (change < 1e-8), change


def test_jet_at_rest_or_along_the_beam_has_the_logits_of_any_other_frame(x64):
    directions = np.array([[3.0, 0, 4], [0, 5, 0], [-3, -5, -4]])
    at_rest = 10 * np.c_[directions, np.linalg.norm(directions, axis=1)]
    boosts = [np.eye(4) for _ in range(3)]
    for boost, axis in zip(boosts[1:], (2, 0), strict=True):
        boost[np.ix_([axis, 3], [axis, 3])] = [[1.25, 0.75], [0.75, 1.25]]
    jets = jetjax.Jets.from_p4(at_rest @ np.stack(boosts))
    logits = compute_logits(load_seeded_model("invariant"), jets)
    assert_allclose(logits[:2], logits[np.array([2, 2])], atol=1e-10)


@pytest.mark.parametrize(("size", "expected"), [("small", 45_000), ("published", 2_030_000)])
def test_parameter_count_is_as_published(size, expected):
    model = Model.create_abstract(jetjax.named_tagger("lgatr", size=size))
    assert_allclose(model.count_parameters(), expected, rtol=0.02)
