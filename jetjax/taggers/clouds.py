"""Taggers on the unordered set of constituents."""

from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array

from jetjax import nets
from jetjax._compile import cached_jit
from jetjax._kernels.blocks import validate_padded_length
from jetjax._kernels.slicing import Tuning
from jetjax.data.jets import Jets
from jetjax.features.clouds import (
    compute_log_inputs,
    compute_log_pair_inputs,
    compute_relative_coordinates,
    compute_track_inputs,
)
from jetjax.taggers import descriptions
from jetjax.taggers.declared_inputs import DeclaredInputs, stack_kinematics
from jetjax.taggers.input_checks import bind_inputs
from jetjax.taggers.jet_inputs import compute_log_pt
from jetjax.taggers.tagger import COSINE_RECIPE, Tagger, create_clipped_adamw

_LOG_INPUTS_DESCRIPTION = (
    "5 z, 3 d_eta, 3 d_phi, (ln z + 5) / 1.6, ln dR + 1.6 (with 1e-6 added to z and dR^2 in the "
    "logarithms)"
)
_PAIRS_DESCRIPTION = (
    "ln dR + 1.2, (ln(min(z1, z2) dR) + 7) / 1.5, (ln(min(z1, z2) / (z1 + z2)) + 2) / 1.3, "
    "(ln(z1 z2 dR^2) + 13) / 3, where dR is between the two particles, and 1e-6 is added to each "
    "of z1, z2, z1 + z2 and dR^2 in the logarithms"
)
# The width, heads, layers, readouts and pair widths of `nets.ParticleTransformer`.
_TRANSFORMER_SIZES = {"small": (32, 4, 3, 1, (16,)), "published": (128, 8, 8, 2, (64, 64, 64))}


def define_pfn(
    jet_pt: bool = False,
    extra_inputs: tuple[str, ...] = (),
    collections: tuple[str, ...] = (),
) -> Tagger:
    """Define a particle flow network: a net on the sum of a per-particle net (arXiv:1810.05165).

    Args:
        jet_pt: whether to append the jet's pT to each particle's inputs.
        extra_inputs, collections: additional inputs, as `fit_inputs` returns them.
    """
    declared = DeclaredInputs.from_options(extra_inputs, collections)
    particles = _describe_particles(_LOG_INPUTS_DESCRIPTION, jet_pt)
    return _define_flow_tagger(
        bind_inputs(_compute_pfn_inputs, declared, jet_pt=jet_pt),
        declared,
        input_width=6 if jet_pt else 5,
        description=f"{particles}; weights: 1/32, and 0 for padding",
    )


def define_efn(
    jet_pt: bool = False,
    extra_inputs: tuple[str, ...] = (),
    collections: tuple[str, ...] = (),
) -> Tagger:
    """Define an energy flow network. Its sum is linear in pT, so it is infrared and collinear safe.

    Args:
        jet_pt: whether to append the jet's pT to each particle's inputs.
        extra_inputs, collections: additional inputs, as `fit_inputs` returns them.
    """
    declared = DeclaredInputs.from_options(extra_inputs, collections)
    return _define_flow_tagger(
        bind_inputs(_compute_efn_inputs, declared, jet_pt=jet_pt),
        declared,
        input_width=3 if jet_pt else 2,
        description=f"{_describe_particles('3 d_eta, 3 d_phi', jet_pt)}; weights: z",
    )


def define_transformer(
    size: Literal["small", "published"] = "small",
    tracks: bool = False,
    jet_pt: bool = False,
    extra_inputs: tuple[str, ...] = (),
    collections: tuple[str, ...] = (),
) -> Tagger:
    """Define a transformer whose attention is biased by pair kinematics (after arXiv:2202.03772).

    Args:
        size: "published" has the paper's widths and depth.
        tracks: whether to append charges and vertices to the inputs, as `2pcnn-full` does.
        jet_pt: whether to append the jet's pT to each particle's inputs.
        extra_inputs, collections: additional inputs, as `fit_inputs` returns them.
    """
    declared = DeclaredInputs.from_options(extra_inputs, collections)
    particles = _describe_particles(_LOG_INPUTS_DESCRIPTION, jet_pt)
    input_width = 6 if jet_pt else 5
    if tracks:
        particles += f", and for a charged particle {descriptions.TRACKS}"
        input_width += 4
    return Tagger(
        bind_inputs(_compute_transformer_inputs, declared, tracks=tracks, jet_pt=jet_pt),
        lambda rngs: nets.ParticleTransformer(
            input_width, 4, *_TRANSFORMER_SIZES[size], extras=declared.sizes, rngs=rngs
        ),
        standardize=False,
        optimizer=create_clipped_adamw,
        learning_rate=3e-3 if size == "small" else 1e-3,
        batch_size=64,
        **COSINE_RECIPE,
        bfloat16=True,
        tuning=Tuning(slice_jets=8, crop=True),
        inputs=f"{particles}; mask: false for padding; pairs: {_PAIRS_DESCRIPTION}"
        f"{declared.describe()}. {descriptions.RELATIVE_COORDINATES}",
    )


def _define_flow_tagger(
    features: Callable[[Jets], dict], declared: DeclaredInputs, input_width: int, description: str
) -> Tagger:
    return Tagger(
        features,
        lambda rngs: nets.FlowNet(input_width, extras=declared.sizes, rngs=rngs),
        standardize=False,
        learning_rate=3e-3,
        batch_size=128,
        **COSINE_RECIPE,
        inputs=f"{description}{declared.describe()}. {descriptions.RELATIVE_COORDINATES}",
        tuning=Tuning(slice_jets=16, crop=True),
    )


def _describe_particles(variables: str, jet_pt: bool) -> str:
    if jet_pt:
        variables += ", ln((jet pT + 1 GeV) / 700 GeV)"
    return f"particles: {variables}"


@cached_jit("jet_pt", "declared")
def _compute_pfn_inputs(jets: Jets, jet_pt: bool, declared: DeclaredInputs) -> dict:
    particles = _assemble_particles(
        jets, compute_log_inputs(compute_relative_coordinates(jets)), jet_pt
    )
    inputs = _add_declared_inputs(particles, jets, declared)
    for group in inputs.get("collections", {}).values():
        group["weights"] = group.pop("mask").astype(particles.dtype) / 32
    return inputs | {"weights": jets.mask.astype(particles.dtype) / 32}


@cached_jit("jet_pt", "declared")
def _compute_efn_inputs(jets: Jets, jet_pt: bool, declared: DeclaredInputs) -> dict:
    coordinates = compute_relative_coordinates(jets)
    particles = _assemble_particles(jets, 3 * coordinates[..., 1:], jet_pt)
    inputs = _add_declared_inputs(particles, jets, declared)
    for name, group in inputs.get("collections", {}).items():
        z = stack_kinematics(jets.collections[name].cleaned(), jets, "pt_fraction")[..., 0]
        group["weights"] = jnp.where(group.pop("mask"), z, 0)
    return inputs | {"weights": coordinates[..., 0]}


@cached_jit("tracks", "jet_pt", "declared")
def _compute_transformer_inputs(
    jets: Jets, tracks: bool, jet_pt: bool, declared: DeclaredInputs
) -> dict:
    validate_padded_length(jets.slots, "the transformer")
    coordinates = compute_relative_coordinates(jets)
    columns = [_assemble_particles(jets, compute_log_inputs(coordinates), jet_pt)]
    if tracks:
        columns.append(compute_track_inputs(jets, by="the transformer with tracks"))
    particles = jnp.concatenate(columns, axis=-1, dtype=coordinates.dtype)
    coordinates = declared.append_collections(
        coordinates,
        jets,
        lambda entries: stack_kinematics(entries.cleaned(), jets, "pt_fraction", "deta", "dphi"),
    )
    return _add_declared_inputs(particles, jets, declared) | {
        "pairs": compute_log_pair_inputs(coordinates[:, :, None], coordinates[:, None]),
        "mask": jets.mask,
    }


def _add_declared_inputs(particles: Array, jets: Jets, declared: DeclaredInputs) -> dict:
    jets = jets.cleaned() if declared.inputs else jets
    inputs = {"particles": declared.propagate_non_finite(particles, jets)}
    return inputs | declared.compute_group(jets) | declared.compute_collections(jets)


def _assemble_particles(jets: Jets, values: Array, jet_pt: bool) -> Array:
    """Append the jet's log pT to `values` if `jet_pt`, and zero the padding."""
    if jet_pt:
        log_pt = jnp.broadcast_to(compute_log_pt(jets)[:, None, None], (*values.shape[:2], 1))
        values = jnp.concatenate([values, log_pt], axis=-1)
    return jnp.where(jets.mask[..., None], values, 0)
