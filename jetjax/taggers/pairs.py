"""Taggers that apply learned filters to pairs of constituents."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx

from jetjax import features, nets
from jetjax._compile import cached_jit
from jetjax._kernels.slicing import Tuning
from jetjax.data.jets import Jets
from jetjax.taggers import descriptions
from jetjax.taggers.declared_inputs import DeclaredInputs
from jetjax.taggers.input_checks import bind_inputs
from jetjax.taggers.jet_inputs import compute_jet_kinematics, compute_log_pt
from jetjax.taggers.tagger import Tagger

_FLOW_DESCRIPTION = (
    f"flow_mask: false for padding, which comes last; flow_values: {descriptions.CLOUD}"
)
_JET_DESCRIPTION = "jet: the jet's pT / 1000, eta and phi"


def define_2pcnn(order: features.Order = "pt", extra_inputs: tuple[str, ...] = ()) -> Tagger:
    """Define filters on the energy flow of every pair of constituents (arXiv:1911.02020).

    Args:
        order: the order of the constituents, as for `features.cloud`.
        extra_inputs: additional inputs of the filters, as `fit_inputs` returns them.
    """
    declared = DeclaredInputs.from_options(extra_inputs)
    description = _FLOW_DESCRIPTION
    if order == "fastjet":
        description += ", but in FastJet's order for the constituents of an anti-kT jet"
    return _define_pair_tagger(
        bind_inputs(_compute_2pcnn_inputs, declared, tracks=False, order=order),
        lambda rngs: nets.PairNet(extras=declared.sizes.particles, rngs=rngs),
        f"{description}; {_JET_DESCRIPTION}{declared.describe()}",
    )


def define_2pcnn_full(extra_inputs: tuple[str, ...] = ()) -> Tagger:
    """Define `2pcnn` with additional filters on the charges and vertices of every track pair.

    Args:
        extra_inputs: additional inputs of the filters, as `fit_inputs` returns them.
    """
    declared = DeclaredInputs.from_options(extra_inputs)
    return _define_pair_tagger(
        bind_inputs(_compute_2pcnn_inputs, declared, tracks=True, order="pt"),
        lambda rngs: nets.PairNet(tracks=True, extras=declared.sizes.particles, rngs=rngs),
        f"{_FLOW_DESCRIPTION}; tracks_values and tracks_mask: the same for the charged "
        f"constituents, and {descriptions.TRACKS}; {_JET_DESCRIPTION}{declared.describe()}",
    )


def define_2pcnn_plus(
    logs: bool = True,
    symmetric: bool = False,
    sums: bool = False,
    deep: bool = False,
    extra_inputs: tuple[str, ...] = (),
) -> Tagger:
    """Define jetjax's extension of `2pcnn`. The defaults had the best validation results.

    Args:
        logs, symmetric, sums: as for `nets.PairNetPlus`.
        deep: whether the head has three hidden layers instead of one.
        extra_inputs: additional inputs of the filters, as `fit_inputs` returns them.
    """
    declared = DeclaredInputs.from_options(extra_inputs)
    widths = (256, 128, 128) if deep else (128,)
    return _define_pair_tagger(
        bind_inputs(_compute_2pcnn_plus_inputs, declared),
        lambda rngs: nets.PairNetPlus(
            logs, symmetric, sums, widths, extras=declared.sizes.particles, rngs=rngs
        ),
        f"{_FLOW_DESCRIPTION}; jet: the jet's ln((pT + 1) / 700) and |eta|{declared.describe()}",
    )


def _define_pair_tagger(
    compute_inputs: Callable[[Jets], dict], net: Callable[[nnx.Rngs], nnx.Module], description: str
) -> Tagger:
    return Tagger(
        compute_inputs,
        net,
        standardize=False,
        batch_size=80,
        inputs=f"{description}. {descriptions.RELATIVE_COORDINATES}",
        tuning=Tuning(wide_vectors=True),
    )


@cached_jit("tracks", "order", "declared")
def _compute_2pcnn_inputs(
    jets: Jets, tracks: bool, order: features.Order, declared: DeclaredInputs
) -> dict:
    inputs = {"flow": features.cloud(jets, order=order), "jet": compute_jet_kinematics(jets)}
    if tracks:
        jets.require("charge", "vertex", by="2pcnn-full")
        inputs["tracks"] = features.cloud(jets, tracks=True)
    return _add_declared_inputs(inputs, jets, declared)


@cached_jit("declared")
def _compute_2pcnn_plus_inputs(jets: Jets, declared: DeclaredInputs) -> dict:
    jet_inputs = jnp.stack([compute_log_pt(jets), abs(jets.eta)], axis=-1)
    return _add_declared_inputs({"flow": features.cloud(jets), "jet": jet_inputs}, jets, declared)


def _add_declared_inputs(inputs: dict, jets: Jets, declared: DeclaredInputs) -> dict:
    """Add the declared inputs, in the order of the cloud "flow"."""
    if not declared.inputs:
        return inputs
    jets = jets.cleaned()
    _, mask, indices = (x[..., None] for x in inputs["flow"])
    group = {
        key: jnp.where(mask, jnp.take_along_axis(values, jnp.maximum(indices, 0), axis=-2), 0)
        for key, values in declared.compute_group(jets).items()
    }
    return inputs | group | {"jet": declared.propagate_non_finite(inputs["jet"], jets)}
