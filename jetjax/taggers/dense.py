"""Taggers that apply a dense net to jet observables."""

from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Float

from jetjax import features, nets
from jetjax._compile import cached_jit
from jetjax.data.jets import Jets
from jetjax.errors import check_minimum
from jetjax.taggers import descriptions
from jetjax.taggers.jet_inputs import compute_jet_kinematics
from jetjax.taggers.tagger import Tagger

_NSUBJETTINESS_DESCRIPTION = (
    f"{descriptions.JET} tauN_betaB is the sum over the constituents of pT min(dR to an axis)^B, "
    "divided by the jet's pT and with no R0; it is 0 for N constituents or fewer. The axes are "
    f"{descriptions.KT_AXES}."
)
_TELESCOPING_DESCRIPTION = (
    f"{descriptions.JET} tN_axisA is axis A of N, by decreasing pT of its widest subjet. The axes "
    f"are fjcontrib's one-pass axes at beta = 1, seeded with {descriptions.KT_AXES}. drapidity and "
    "dphi are the axis's minus the jet's. rF is the sum of the constituents that are nearest to "
    "the axis and lie within F times the radius of it. Values for a missing axis are 0."
)


def define_nbody(m: int = 8, mass: bool = True) -> Tagger:
    """Define a dense net on the N-subjettiness basis of m-body phase space (arXiv:1807.04769).

    Args:
        m: the number of bodies. The basis has 3 m - 4 observables.
        mass: whether to append the jet mass to the inputs.
    """
    check_minimum("m", m, 2)
    names = list(features.nbody_names(m))
    if mass:
        names.append("the jet mass")
    return Tagger(
        partial(_compute_nbody_inputs, m=m, mass=mass),
        lambda rngs: nets.DenseNet(
            len(names), (300, 300, 100, 100), dropout=(0.2, 0.2, 0.1, 0.1), rngs=rngs
        ),
        epochs=1500,
        patience=20,
        inputs=f"features: {', '.join(names)}. {_NSUBJETTINESS_DESCRIPTION}",
    )


def define_tjet(radius: float, rounded: bool = False) -> Tagger:
    """Define a net with one hidden layer on the telescoping deconstruction (arXiv:1911.02020).

    Args:
        radius, rounded: as for `features.telescoping`.
    """
    names = ", ".join([*features.telescoping_names(), "and the jet's pT / 1000", "eta", "phi"])
    return Tagger(
        partial(_compute_tjet_inputs, radius=radius, rounded=rounded),
        lambda rngs: nets.DenseNet(63, [128], rngs=rngs),
        batch_size=80,
        inputs=f"features: {names}. {_TELESCOPING_DESCRIPTION} The radius is {radius}.",
    )


def define_efp(degree: int = 5, beta: float = 0.5) -> Tagger:
    """Define a linear model on the energy flow polynomials (arXiv:1712.07124).

    Args:
        degree, beta: as for `features.efps`.
    """
    names = features.efp_names(degree)[1:]  # the first polynomial is constant
    return Tagger(
        partial(_compute_efp_inputs, degree=degree, beta=beta),
        lambda rngs: nets.DenseNet(len(names), [], rngs=rngs),
        learning_rate=0.01,
        epochs=1500,
        patience=50,
        inputs=f"features: those of EnergyFlow's EFPSet('d<={degree}', measure='hadr', "
        f"beta={beta}), in its order and without the first: {', '.join(names)}.",
    )


def _compute_nbody_inputs(jets: Jets, m: int, mass: bool) -> Float[Array, "jets inputs"]:
    basis = features.nbody_basis(jets, m)
    return _stack_columns(basis, jets.mass) if mass else basis


def _compute_tjet_inputs(jets: Jets, radius: float, rounded: bool) -> Float[Array, "jets 63"]:
    return _stack_columns(features.telescoping(jets, radius, rounded), compute_jet_kinematics(jets))


@cached_jit("degree")
def _compute_efp_inputs(jets: Jets, degree: int, beta: float) -> Float[Array, "jets graphs"]:
    return features.efps(jets, degree, beta)[..., 1:]


@cached_jit()
def _stack_columns(left: Array, right: Array) -> Array:
    return jnp.column_stack([left, right])
