"""Reclustering of a jet's constituents, and the exclusive subjets that follow from it."""

from functools import partial
from math import inf
from typing import Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jetjax import kinematics
from jetjax._compile import cached_jit
from jetjax._kernels.batch_axes import map_batch_axes
from jetjax._kernels.blocks import MAX_PADDED_LENGTH, validate_padded_length
from jetjax._kernels.clustering import cluster_jets
from jetjax._kernels.clustering.definitions import JetDefinition, SphericalDefinition
from jetjax._kernels.loops import repeat_with_limit
from jetjax.data.jets import Jets
from jetjax.errors import InputError, check_choice, check_minimum

Algorithm = (
    Literal["kt", "ca", "antikt", "durham", "ee_kt", "ee_ca", "ee_antikt"]
    | float
    | tuple[Literal["ee"], float]
)
Scheme = Literal["e", "wta"]

_POWERS = {"kt": 1.0, "ca": 0.0, "antikt": -1.0}
_EE_POWERS = {"durham": 1.0} | {f"ee_{name}": power for name, power in _POWERS.items()}
_MAX_POWER = 4  # above it, pT^2p overflows float32


class Tree(NamedTuple):
    """A clustering history, with one entry per constituent, in the order of the input.

    A cluster is identified by its *leader*: the constituent reached by following the harder input
    of every merge. A merge therefore ends the cluster of the softer input, and each constituent's
    entry describes the merge that ended the cluster that it led.

    Attributes:
        rank: the number of clusters left after that merge; 0 for the whole jet's leader and -1 for
            padding. The exclusive N subjets are led by the constituents of ranks 0 to N - 1.
        parent: the index of the leader that it merged into; its own for rank 0, -1 for padding.
        distance: the distance of that merge, or 0. It has no gradient; see `merging_scales`.
    """

    rank: Int[Array, "*batch length"]
    parent: Int[Array, "*batch length"]
    distance: Float[Array, "*batch length"]


class Subjets(NamedTuple):
    """Exclusive subjets, in order of decreasing pT, or energy for an e+e- algorithm.

    Attributes:
        p4: their four-momenta; zero if a jet has too few constituents. See `subjet_masses`.
        membership: the subjet index of each constituent; -1 for padding.
    """

    p4: Float[Array, "*batch n 4"]
    membership: Int[Array, "*batch length"]


def cluster(
    jets: Jets, algorithm: Algorithm = "kt", scheme: Scheme = "e", radius: ArrayLike | None = None
) -> Tree:
    """Recluster each jet until one cluster is left, as FastJet does with a very large radius.

    The pair with the smallest min(pT_1^2p, pT_2^2p) dR^2 merges first, where dR is the distance in
    rapidity and azimuth. An e+e- algorithm has 2 min(E_1^2p, E_2^2p) (1 - cos theta) instead. Exact
    ties go to the earlier constituents; at a padded length above 512, their order is unspecified.

    Args:
        jets: of any batch shape, padded to at most 16,384 constituents.
        algorithm: "kt" (p = 1), "ca" for Cambridge/Aachen (p = 0), "antikt" (p = -1), or p
            itself, from -4 to 4. For e+e- collisions, "durham" or "ee_kt" (p = 1), "ee_ca",
            "ee_antikt", or the tuple ("ee", p).
        scheme: "e" adds four-momenta; "wta" (winner takes all) adds pT, or energy for an e+e-
            algorithm, and keeps the harder input's direction.
        radius: if set, the beam is a neighbor of every cluster, at this dR or theta. A cluster is
            final once that distance is the smallest, and its leader is then its own parent. See
            `inclusive_jets`.

    Returns:
        The clustering history, whose arrays have the shape of `jets.mask`.

    >>> jets = Jets.from_ptetaphim([10.0, 100.0, 50.0], [0.1, 0.0, 0.6], [0.0, 0.0, 0.0])
    >>> tree = cluster(jets)
    >>> tree.rank.tolist(), tree.parent.tolist()
    ([2, 0, 1], [1, 1, 1])
    """
    power, is_spherical = resolve_algorithm(algorithm)
    check_choice("scheme", scheme, ("e", "wta"))
    validate_padded_length(jets.slots, "clustering", MAX_PADDED_LENGTH)
    if isinstance(radius, int | float) and not radius > 0:
        raise InputError(f"`radius` must be positive, got {radius}")
    radius = inf if radius is None else radius
    return _build_tree(jets.p4, jets.mask, power, scheme == "wta", radius, is_spherical)


def resolve_tree(
    jets: Jets,
    tree: Tree | None,
    algorithm: Algorithm,
    scheme: Scheme = "e",
    radius: ArrayLike | None = None,
) -> Tree:
    """Validate and return a feature's argument `tree`, or cluster `jets` if it is None."""
    if tree is None:
        return cluster(jets, algorithm, scheme, radius)
    check_choice("scheme", scheme, ("e", "wta"))
    if not isinstance(tree, Tree):
        raise InputError(f"`tree` must be the Tree that cluster returns, not {type(tree).__name__}")
    for array in tree:
        if array.shape != jets.mask.shape:
            raise InputError(
                f"`tree` has shape {array.shape}, but `jets.mask` has {jets.mask.shape}; cluster "
                "these same jets, at the same padded length"
            )
    is_traced = any(isinstance(x, jax.core.Tracer) for x in (tree.rank, jets.mask))
    if not is_traced and ((np.asarray(tree.rank) >= 0) != np.asarray(jets.mask)).any():
        raise InputError(
            "`tree` has other constituents than `jets.mask`; cluster again after grooming"
        )
    return tree


@cached_jit("is_spherical")
def _build_tree(
    p4: Array, mask: Array, power: Array, winner_takes_all: Array, radius: Array, is_spherical: bool
) -> Tree:
    chex.assert_shape(p4, (*mask.shape, 4))
    batch_shape = mask.shape[:-1]
    radius = jnp.full(batch_shape, radius, p4.dtype)
    if is_spherical:  # the chord; beyond pi, only the last cluster is final, as in FastJet
        radius = jnp.where(radius > jnp.pi, inf, 2 * jnp.sin(radius / 2))
    definition = get_definition_type(is_spherical)(
        jnp.full(batch_shape, power, p4.dtype), jnp.full(batch_shape, winner_takes_all), radius**2
    )
    return Tree(*map_batch_axes(cluster_jets, batch_shape, p4, mask, definition))


def resolve_algorithm(algorithm: Algorithm) -> tuple[float, bool]:
    """Return the power p of `algorithm`, and whether it is for e+e- collisions."""
    if isinstance(algorithm, str):
        check_choice("algorithm", algorithm, _POWERS | _EE_POWERS)
        return (_POWERS | _EE_POWERS)[algorithm], algorithm in _EE_POWERS
    match algorithm:
        case ("ee", int() | float() | np.number() as power):
            is_spherical = True
        case [*_]:
            raise InputError(f'a tuple for `algorithm` must be ("ee", power), got {algorithm}')
        case _:
            power, is_spherical = algorithm, False
    if not abs(power) <= _MAX_POWER:
        raise InputError(
            f"`algorithm` must be a power from -{_MAX_POWER} to {_MAX_POWER}, got {power}"
        )
    return float(power), is_spherical


def get_definition_type(is_spherical: bool) -> type[JetDefinition]:
    return SphericalDefinition if is_spherical else JetDefinition


def gather_constituents(values: Array, indices: Array) -> Array:
    """Return each jet's `values` at `indices`. The index -1 of padding reads entry 0."""
    return jnp.take_along_axis(values, jnp.maximum(indices, 0), axis=-1, mode="promise_in_bounds")


def find_leaders(tree: Tree, is_leader: Array) -> Int[Array, "*batch length"]:
    """Return the index of each constituent's first ancestor, itself included, that `is_leader`."""
    index = lax.broadcasted_iota(jnp.int32, tree.parent.shape, tree.parent.ndim - 1)
    pointer = jnp.where(is_leader | (tree.rank <= 0), index, tree.parent)
    length = index.shape[-1]
    max_depth = length if isinstance(length, int) else MAX_PADDED_LENGTH  # it may be symbolic
    # Pointer jumping: each step halves the remaining depth. The state is (previous, current).
    return repeat_with_limit(
        max_depth.bit_length(),
        lambda state: state[0] != state[1],
        lambda state: (state[1], gather_constituents(state[1], state[1])),
        (index, pointer),
    )[1]


def find_subjet_ranks(tree: Tree, n: int) -> Int[Array, "*batch length"]:
    """Return each constituent's exclusive subjet among `n`, as the rank of its leader."""
    return gather_constituents(tree.rank, find_leaders(tree, tree.rank < n))


def sum_by_group(values: Array, group: Array, group_count: int) -> Float[Array, "*batch groups k"]:
    """Sum `values` (..., length, k) by each constituent's `group`; skip groups out of range."""
    sum_segments = partial(jax.ops.segment_sum, num_segments=group_count)
    return jnp.vectorize(sum_segments, signature="(length,k),(length)->(groups,k)")(values, group)


def exclusive_subjets(
    jets: Jets,
    n: int,
    algorithm: Algorithm = "kt",
    scheme: Scheme = "e",
    *,
    tree: Tree | None = None,
) -> Subjets:
    """Stop `cluster` when `n` clusters are left, and return those.

    Gradients flow through the momenta, with the tree held fixed.

    Args:
        jets: of any batch shape.
        n: the number of subjets.
        algorithm: as for `cluster`.
        scheme: as for `cluster`. With "wta" a subjet is massless, with its leader's direction and
            the scalar sum of its constituents' pT, or energy for an e+e- algorithm.
        tree: the result of `cluster(jets, algorithm, scheme)`, to avoid clustering again.

    Returns:
        The subjets' momenta in GeV, of shape (..., n, 4), and each constituent's subjet index.

    >>> jets = Jets.from_ptetaphim([10.0, 100.0, 50.0], [0.1, 0.0, 0.6], [0.0, 0.0, 0.0])
    >>> exclusive_subjets(jets, n=2).membership.tolist()
    [0, 0, 1]
    """
    check_minimum("n", n, 1)
    tree = resolve_tree(jets, tree, algorithm, scheme)
    return _build_subjets(jets, tree, n, scheme, resolve_algorithm(algorithm)[1])


def _compute_wta_momenta(leader: Array, scale: Array, is_spherical: bool) -> Array:
    """Return massless momenta along `leader`, whose pT or energy is `scale`."""
    if is_spherical:
        direction = SphericalDefinition.compute_direction(leader)
        return scale[..., None] * jnp.stack([*direction, jnp.ones_like(scale)], axis=-1)
    direction = kinematics.rapidity(leader), kinematics.phi(leader)
    return kinematics.p4_from_ptetaphim(scale, *direction, jnp.zeros_like(scale))


def compute_scale(p4: Array, is_spherical: bool) -> Array:
    """Return what makes a cluster hard: its pT, or its energy for an e+e- algorithm."""
    return p4[..., 3] if is_spherical else kinematics.pt(p4)


@cached_jit("n", "scheme", "is_spherical")
def _build_subjets(jets: Jets, tree: Tree, n: int, scheme: Scheme, is_spherical: bool) -> Subjets:
    p4 = jets.cleaned().p4
    subjet_rank = find_subjet_ranks(tree, n)
    if scheme == "wta":
        scale = sum_by_group(compute_scale(p4, is_spherical)[..., None], subjet_rank, n)[..., 0]
        subjets = _compute_wta_momenta(sum_by_group(p4, tree.rank, n), scale, is_spherical)
    else:
        subjets = sum_by_group(p4, subjet_rank, n)
    order = jnp.argsort(-compute_scale(subjets, is_spherical), axis=-1)
    index = jnp.where(jets.mask, gather_constituents(jnp.argsort(order, axis=-1), subjet_rank), -1)
    return Subjets(jnp.take_along_axis(subjets, order[..., None], axis=-2), index.astype(jnp.int32))


@cached_jit()
def subjet_masses(jets: Jets, subjets: Subjets) -> Float[Array, "*batch n"]:
    """Compute the invariant mass of each subjet's constituents, as accurately as float64 would.

    `subjets.p4` is rounded: in float32, it does not resolve masses below 1/1000 of the energy.

    Args:
        jets: of any batch shape.
        subjets: the result of `exclusive_subjets` for `jets`.

    Returns:
        The masses in GeV, of shape (..., n).

    >>> jets = Jets.from_ptetaphim([10.0, 100.0, 50.0], [0.1, 0.0, 0.6], [0.0, 0.0, 0.0])
    >>> round(float(subjet_masses(jets, exclusive_subjets(jets, n=2))[0]), 2)
    3.16
    """
    sum_subjets = partial(sum_by_group, group=subjets.membership, group_count=subjets.p4.shape[-2])
    return kinematics.mass_of_sum(jets.cleaned().p4, sum_subjets)
