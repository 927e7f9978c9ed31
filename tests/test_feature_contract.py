import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jetjax import features
from tests import contract
from tests.toys import make_toy_jets

OTHER_JET = make_toy_jets(1, slots=10, seed=5)[0]
FEATURES = {
    "nbody": lambda jets: features.nbody_basis(jets, 4),
    "wta": lambda jets: features.nsubjettiness_ratio(jets, 2, 0.5, "wta"),
    "onepass": lambda jets: features.nsubjettiness(jets, 2, 1.5, "onepass"),
    "subjets": lambda jets: features.exclusive_subjets(jets, 2, "antikt").p4[..., 2:],
    "image": lambda jets: features.image(jets, 8, 0.8, smoothing=1.0),
    "aligned image": lambda jets: features.image(jets, 8, 0.8, align=True, smoothing=1.0),
    "pairs": lambda jets: features.pairs(jets, top_k=5).values,
    "track pairs": lambda jets: features.pairs(jets, top_k=5, tracks=True).values,
    "telescoping": features.telescoping,
    "soft drop": lambda jets: features.soft_drop(jets, 0.1, 1.0).mass,
    "correlators": lambda jets: jnp.stack(features.correlators(jets), axis=-1),
    "n3": features.n3,
    "angularity": lambda jets: features.angularity(jets, 1.0, 0.5),
    "trim": lambda jets: features.trim(jets, 0.1, 0.1).mass,
    "inclusive": lambda jets: features.inclusive_jets(jets, 0.2, 0.5, 30.0, 3, True).pt,
    "efps": lambda jets: features.efps(jets, 3, 0.5),
    "smooth e3c": lambda jets: features.e3c(jets, np.array([0, 0.1, 0.3]), True, smoothing=0.3),
    "charge": features.jet_charge,
    "lund": lambda jets: jnp.stack(features.lund(jets)[:3], axis=-1)[..., :8, :],
    "lund image": lambda jets: features.lund_image(jets, 6, smoothing=1.0),
    "lund tree": lambda jets: features.lund_tree(jets, 1.0).lundnet_inputs[..., :12, :],
    "durham": lambda jets: features.merging_scales(jets, 3, "durham", normalize=True),
    "compact jets": lambda jets: (
        features.inclusive_jets(jets, 0.2, "ee_antikt", 30.0, 3, True, max_constituents=24).pt
    ),
    "spectral": lambda jets: features.spectral_emd(jets, OTHER_JET),
}
QUICK_FEATURES = "wta", "image", "pairs", "soft drop", "angularity", "efps", "charge"


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x in QUICK_FEATURES else pytest.mark.slow) for x in FEATURES],
)
def test_feature_satisfies_contract(x64, name):
    assert abs(contract.assert_contract(FEATURES[name])).max() > 0


def test_angle_smoothing_gives_the_angular_gradient_of_the_smoothed_image(x64):
    contract.assert_contract(
        lambda jets: features.image(jets, 8, 0.8, angle_smoothing=1.0), smooth=FEATURES["image"]
    )


@pytest.mark.parametrize("name", FEATURES)
def test_feature_accepts_any_batch_shape_without_dtype_promotion(name):
    jets = make_toy_jets(6)
    shape = jax.eval_shape(FEATURES[name], jets).shape[1:]
    grid = jax.tree.map(lambda x: x.reshape(2, 3, *x.shape[1:]), jets)
    with jax.numpy_dtype_promotion("strict"):
        for batch in (jets[0], grid, jets[:0]):
            actual = jax.eval_shape(FEATURES[name], batch)
            assert (actual.shape, actual.dtype) == (batch.batch_shape + shape, np.float32)


def test_nsubjettiness_is_differentiable_in_beta(x64):
    jets = make_toy_jets(4, dtype=float)
    tau = jax.jit(lambda beta: features.nsubjettiness(jets, 2, beta))
    assert_allclose(jax.jacfwd(tau)(1.0), (tau(1 + 1e-6) - tau(1 - 1e-6)) / 2e-6, rtol=1e-6)
