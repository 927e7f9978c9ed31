"""The argument `tree` of the features that cluster."""

from functools import partial

import jax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jetjax import InputError, features
from tests.toys import make_toy_jets

# Each feature, and the arguments of `cluster` that give its default tree.
FEATURES = [
    (partial(features.exclusive_subjets, n=2), ("kt",)),
    (features.soft_drop, ("ca",)),
    (features.collinear_drop, ("ca",)),
    (features.lund, ("ca",)),
    (features.lund_image, ("ca",)),
    (partial(features.nsubjettiness, n=2), ("kt",)),
    (partial(features.nsubjettiness_ratio, n=2, axes="wta"), ("kt", "wta")),
    (partial(features.nbody_basis, m=3), ("kt",)),
    (features.telescoping, ("kt",)),
    (partial(features.angularity, axis="wta"), ("kt", "wta")),
    (features.inclusive_jets, ("antikt", "e", 0.4)),
    (features.trim, ("kt", "e", 0.2)),
    (features.filter, ("ca", "e", 0.3)),
]


@pytest.mark.parametrize(("feature", "definition"), FEATURES)
def test_documented_tree_gives_the_default_program(feature, definition):
    jets = make_toy_jets(3)

    def lower(function):
        return jax.jit(lambda jets: function(jets)).lower(jets).as_text()

    assert lower(lambda x: feature(x, tree=features.cluster(x, *definition))) == lower(feature)
    tree = jax.eval_shape(features.cluster, jets[:2])
    with pytest.raises(InputError, match=r"`tree` has shape \(2, 24\), but `jets.mask` has \(3,"):
        feature(jets, tree=tree)


def test_provided_tree_is_used_and_must_match_the_mask():
    jets = make_toy_jets(3)
    tree = features.cluster(jets, "antikt")
    actual = features.exclusive_subjets(jets, 3, tree=tree)
    assert_allclose(actual.p4, features.exclusive_subjets(jets, 3, "antikt").p4)
    with pytest.raises(AssertionError):
        assert_array_equal(actual.membership, features.exclusive_subjets(jets, 3).membership)
    with pytest.raises(InputError, match="other constituents"):
        features.lund(jets.where(jets.charge != 0), tree=tree)
    with pytest.raises(InputError, match="must be the Tree"):
        features.lund(jets, tree="ca")
