"""ParticleNet and the Particle Transformer, with the input variables of JetClass."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jetjax import nets
from jetjax._compile import cached_jit
from jetjax._kernels.slicing import Tuning
from jetjax.data.jets import Jets
from jetjax.errors import InputError, check_minimum
from jetjax.features.jetclass import (
    Variable,
    argsort_by_pt,
    compute_pair_inputs,
    compute_particle_inputs,
    parse_variables,
    select_hardest,
)
from jetjax.nets.particle_net import list_neighbor_counts
from jetjax.taggers import descriptions
from jetjax.taggers.declared_inputs import DeclaredInputs, stack_kinematics
from jetjax.taggers.input_checks import bind_inputs
from jetjax.taggers.tagger import COSINE_RECIPE, Tagger, create_clipped_adamw

_POINT_VARIABLES = Variable("deta"), Variable("dphi")
_PAIRS_DESCRIPTION = (
    "the logarithms of min(pT1, pT2) dR, min(pT1, pT2) / (pT1 + pT2), dR and (p1 + p2)^2, each "
    "clipped below at 1e-8, with dR in rapidity and azimuth"
)


def define_particlenet(
    inputs: str = "kin",
    particles: int = 128,
    convolutions: tuple[tuple[int, ...], ...] = ((64,) * 3, (128,) * 3, (256,) * 3),
    neighbours: int | tuple[int, ...] = 16,
    fusion: int = 0,
    hidden: tuple[int, ...] = (256,),
    use_counts: bool = True,
    extra_inputs: tuple[str, ...] = (),
    collections: tuple[str, ...] = (),
    collection_lengths: tuple[int, ...] = (),
) -> Tagger:
    """Define ParticleNet: convolutions over each particle's nearest neighbors (arXiv:1902.08570).

    Args:
        inputs: "kin" for kinematics, "kinpid" to add charge and particle type, or "full" to add
            impact parameters as well. With "", the particles have only `extra_inputs`.
        particles: the maximum number of constituents per jet. Those of highest pT are used.
        convolutions, neighbours, fusion, hidden: as for `nets.ParticleNet`.
        use_counts: whether the sum over a jet's particles is divided by their count, or else by
            `particles`, as with weaver's option of this name.
        extra_inputs, collections: additional inputs, as `fit_inputs` returns them.
        collection_lengths: the maximum length of each collection, whose first entries are used.
    """
    variables = parse_variables(inputs)
    declared = DeclaredInputs.from_options(extra_inputs, collections, collection_lengths)
    check_minimum("the count of `inputs`", len(variables) + declared.sizes.particles.width, 1)
    _check_positive(particles=particles, neighbours=neighbours, hidden=hidden or 1)
    _check_positive(convolutions=[min(widths, default=0) for widths in convolutions])
    check_minimum("fusion", fusion, 0)
    neighbor_counts = list_neighbor_counts(neighbours, len(convolutions))
    sizes = len(variables), convolutions, neighbor_counts, fusion, hidden
    pooling_length = None if use_counts else particles + sum(collection_lengths)
    return _define_jetclass_tagger(
        bind_inputs(
            _compute_particlenet_inputs, declared, variables=variables, max_particles=particles
        ),
        lambda rngs: nets.ParticleNet(
            *sizes, pooling_length=pooling_length, extras=declared.sizes, rngs=rngs
        ),
        Tuning(slice_jets=8, crop=True),
        f"{_describe_particles(variables, particles)}; points: deta, dphi{declared.describe()}",
    )


def define_part(
    inputs: str = "kin",
    particles: int = 128,
    widths: tuple[int, ...] = (128, 512, 128),
    pair_widths: tuple[int, ...] = (64, 64, 64),
    heads: int = 8,
    layers: int = 8,
    readouts: int = 2,
    expansion: int = 4,
    pair_activation: bool | None = None,
    hidden: tuple[int, ...] = (),
    activation: Literal["gelu", "relu"] = "gelu",
    head_activation: Literal["gelu", "relu"] = "relu",
    remove_self_pair: bool = False,
    block_ids_with_attn_mask: tuple[int, ...] | None = None,
    precise_pair_mass: bool = True,
    version: Literal[1, 2, 3] = 1,
    pair_embedding: bool = True,
    extra_inputs: tuple[str, ...] = (),
    collections: tuple[str, ...] = (),
    collection_lengths: tuple[int, ...] = (),
) -> Tagger:
    """Define the Particle Transformer (arXiv:2202.03772), by default as published.

    Args:
        inputs, particles, collection_lengths: as for `define_particlenet`.
        activation, head_activation, remove_self_pair, block_ids_with_attn_mask: as for `nets.ParT`.
        precise_pair_mass: if false, a pair's m^2 is E^2 - p^2, with weaver's rounding errors.
        version: 1, 2 or 3, as for `nets.ParT`.
        pair_embedding: if false, the attention has no bias, and no pair inputs are computed.
        widths, pair_widths, heads, layers, readouts, expansion, hidden: as for `nets.ParT`.
        pair_activation: likewise. The default is true for version 1 only.
        extra_inputs, collections: additional inputs, as `fit_inputs` returns them.
    """
    variables = parse_variables(inputs)
    declared = DeclaredInputs.from_options(extra_inputs, collections, collection_lengths)
    check_minimum("the count of `inputs`", len(variables) + declared.sizes.particles.width, 1)
    _check_positive(
        particles=particles,
        widths=widths,
        heads=heads,
        layers=layers,
        readouts=readouts,
        expansion=expansion,
        pair_widths=pair_widths or 1,
        hidden=hidden or 1,
    )
    if not set(block_ids_with_attn_mask or ()) <= set(range(layers)):
        raise InputError(
            f"`block_ids_with_attn_mask` must be from 0 to {layers - 1}, "
            f"got {block_ids_with_attn_mask}"
        )
    sizes = widths, pair_widths if pair_embedding else None, heads, layers, readouts, expansion
    pair_activation = version == 1 if pair_activation is None else pair_activation
    pairs_description = f"; pairs: {_PAIRS_DESCRIPTION}" if pair_embedding else ""
    tagger = _define_jetclass_tagger(
        bind_inputs(
            _compute_part_inputs,
            declared,
            variables=variables,
            max_particles=particles,
            precise_mass=precise_pair_mass,
            has_pairs=pair_embedding,
        ),
        lambda rngs: nets.ParT(
            len(variables),
            *sizes,
            pair_activation,
            hidden,
            version=version,
            activation=activation,
            head_activation=head_activation,
            remove_self_pair=remove_self_pair,
            block_ids_with_attn_mask=block_ids_with_attn_mask,
            extras=declared.sizes,
            rngs=rngs,
        ),
        Tuning(slice_jets=32, crop=True),
        f"{_describe_particles(variables, particles)}{pairs_description}{declared.describe()}",
    )
    return replace(tagger, options={"pair_activation": pair_activation})


def _check_positive(**options: int | Sequence[int]) -> None:
    """Require each option to be a positive size, or a non-empty sequence of positive sizes."""
    for name, sizes in options.items():
        check_minimum(name, sizes if isinstance(sizes, int) else min(sizes, default=0), 1)


def _define_jetclass_tagger(
    features: Callable[[Jets], dict],
    net: Callable[[nnx.Rngs], nnx.Module],
    tuning: Tuning,
    description: str,
) -> Tagger:
    return Tagger(
        features,
        net,
        standardize=False,
        optimizer=create_clipped_adamw,
        batch_size=64,
        **COSINE_RECIPE,
        bfloat16=True,
        inputs=f"{description}. {descriptions.JETCLASS_VARIABLES}",
        tuning=tuning,
        constituent_order=argsort_by_pt,
    )


def _describe_particles(variables: tuple[Variable, ...], max_particles: int) -> str:
    return (
        f"particles: for the {max_particles} constituents of highest pT, "
        f"{descriptions.describe_variables(variables)}; mask: false for padding"
    )


@cached_jit("variables", "max_particles", "declared")
def _compute_particlenet_inputs(
    jets: Jets, variables: tuple[Variable, ...], max_particles: int, declared: DeclaredInputs
) -> dict:
    def compute_points(entries: Jets) -> Array:
        deta, dphi = jnp.unstack(stack_kinematics(entries, jets, "deta", "dphi"), axis=-1)
        return jnp.stack([jnp.where(jets.eta[:, None] < 0, -deta, deta), dphi], axis=-1)

    jets = declared.truncate_collections(jets)
    points = compute_particle_inputs(jets, _POINT_VARIABLES)
    inputs, points = _select_particles(jets, variables, max_particles, declared, points)
    return inputs | {"points": declared.append_collections(points, jets, compute_points)}


@cached_jit("variables", "max_particles", "declared", "precise_mass", "has_pairs")
def _compute_part_inputs(
    jets: Jets,
    variables: tuple[Variable, ...],
    max_particles: int,
    declared: DeclaredInputs,
    precise_mass: bool,
    has_pairs: bool,
) -> dict:
    jets = declared.truncate_collections(jets)
    inputs, p4 = _select_particles(jets, variables, max_particles, declared, jets.p4)
    if not has_pairs:
        return inputs
    p4 = declared.append_collections(p4, jets, lambda entries: entries.p4)
    return inputs | {"pairs": compute_pair_inputs(p4, precise_mass)}


def _select_particles(
    jets: Jets,
    variables: tuple[Variable, ...],
    max_particles: int,
    declared: DeclaredInputs,
    coordinates: Array,
) -> tuple[dict, Array]:
    """Return the inputs that both nets take, and the `coordinates` of the selected particles."""
    particles = declared.propagate_non_finite(compute_particle_inputs(jets, variables), jets)
    group = {"particles": particles} | declared.compute_group(jets)
    mask, coordinates, *values = select_hardest(jets, max_particles, coordinates, *group.values())
    inputs = dict(zip(group, values, strict=True)) | declared.compute_collections(jets)
    return inputs | {"mask": mask}, coordinates
