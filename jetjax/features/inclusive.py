"""Inclusive jet finding, in events or within jets, and the groomers that are built on it."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jetjax import kinematics
from jetjax._compile import cached_jit
from jetjax.data.columns import PerJet
from jetjax.data.jets import Jets
from jetjax.errors import InputError, check_minimum
from jetjax.features.clustering import (
    Algorithm,
    Tree,
    compute_scale,
    find_leaders,
    gather_constituents,
    resolve_algorithm,
    resolve_tree,
    sum_by_group,
)


def inclusive_jets(
    particles: Jets,
    radius: ArrayLike = 0.4,
    algorithm: Algorithm = "antikt",
    pt_min: ArrayLike = 20.0,
    max_jets: int = 8,
    drop_softer: bool = False,
    *,
    max_constituents: int | None = None,
    tree: Tree | None = None,
) -> Jets:
    """Find inclusive jets as FastJet does.

    Each jet retains all fields of its constituents. Gradients flow through their momenta, with the
    clustering held fixed.

    Args:
        particles: whole events of up to 16,384 particles, or jets to find subjets in, of any batch
            shape.
        radius: the jet radius R; for an e+e- algorithm, an opening angle in radians.
        algorithm: as for `cluster`.
        pt_min: the minimum pT of a jet, in GeV.
        max_jets: the length of the new batch axis.
        drop_softer: if there are more than `max_jets` jets, return the hardest.
        max_constituents: the padded length of the jets, whose constituents then come first, in
            input order. By default they stay at their input indices, so each jet is as long as the
            event.
        tree: the result of `cluster(particles, algorithm, radius=radius)`.

    Returns:
        Jets with batch shape (*batch, max_jets), and empty where there are fewer. They are ordered
        by decreasing pT, or energy for an e+e- algorithm. Their column `jets_found` is the number
        of jets that reach `pt_min`.

    Raises:
        InputError: if an event has more than `max_jets` jets, without `drop_softer`, or a jet has
            more than `max_constituents`. Under `jit` or `vmap`, which cannot raise, all momenta of
            that event's jets are NaN instead.

    >>> event = Jets.from_ptetaphim([30.0, 100.0, 50.0, 5.0], [0.1, 0.0, 2.0, -2.0], 0.0)
    >>> jets = inclusive_jets(event, max_jets=3)
    >>> jets.multiplicity.tolist(), jets.pt.round().tolist()
    ([2, 1, 0], [130.0, 50.0, 0.0])
    """
    check_minimum("max_jets", max_jets, 1)
    if max_constituents is not None:
        check_minimum("max_constituents", max_constituents, 1)
    tree = resolve_tree(particles, tree, algorithm, radius=radius)
    is_spherical = resolve_algorithm(algorithm)[1]
    jets, sizes = _select_inclusive_jets(
        particles, tree, pt_min, max_jets, drop_softer, max_constituents, is_spherical
    )
    if isinstance(sizes, jax.core.Tracer):
        return jets
    count = np.asarray(jets.per_jet["jets_found"]).max(initial=0)
    if count > max_jets and not drop_softer:
        raise InputError(
            f"an event has {count} jets above `pt_min`, but `max_jets` is {max_jets}; "
            "increase either, or select the hardest with `drop_softer=True`"
        )
    if max_constituents and (size := np.asarray(sizes).max(initial=0)) > max_constituents:
        raise InputError(
            f"a jet has {size} constituents, but `max_constituents` is {max_constituents}"
        )
    return jets


@cached_jit("max_jets", "drop_softer", "max_constituents", "is_spherical")
def _select_inclusive_jets(
    particles: Jets,
    tree: Tree,
    pt_min: ArrayLike,
    max_jets: int,
    drop_softer: bool,
    max_constituents: int | None,
    is_spherical: bool,
) -> tuple[Jets, Int[Array, "*batch max_jets"]]:
    """Return the jets, and the constituent count of each before any truncation."""
    axis = len(particles.batch_shape)

    def repeat_per_jet(array: Array) -> Array:
        return jnp.repeat(jnp.expand_dims(array, axis), max_jets, axis)

    leader, p4, pt = _sum_clusters(particles, tree)
    is_jet = (pt >= 0) & (pt >= jnp.asarray(pt_min, pt.dtype))
    jet_counts = is_jet.sum(axis=-1, dtype=jnp.int32)
    hardest = _find_hardest(jnp.where(is_jet, compute_scale(p4, is_spherical), -1), max_jets)
    is_truncated = (jet_counts > max_jets) & (not drop_softer)
    jets = jax.tree.map(repeat_per_jet, particles)
    if max_constituents is None:
        jets = jets.where(leader[..., None, :] == hardest[..., None])
        sizes = jets.multiplicity
    else:
        indices, sizes = _list_constituents(leader, hardest, max_constituents)
        is_truncated |= (sizes > max_constituents).any(axis=-1)

        def gather_field(values: Array) -> Array:
            shape = indices.shape + (1,) * (values.ndim - axis - 1)
            return jnp.take_along_axis(
                jnp.expand_dims(values, axis), indices.reshape(shape), axis + 1, mode="clip"
            )

        jets = replace(
            particles.map_constituents(gather_field),
            mask=lax.broadcasted_iota(jnp.int32, indices.shape, axis + 1) < sizes[..., None],
            per_jet=jets.per_jet,
            collections=jets.collections,
        )
    columns = PerJet(jets.per_jet | {"jets_found": repeat_per_jet(jet_counts)})
    # As a factor, the NaN also reaches the gradients.
    nan_factor = jnp.where(is_truncated, jnp.nan, 1).astype(jets.p4.dtype)[..., None, None, None]
    return replace(jets, p4=jets.p4 * nan_factor, per_jet=columns, buckets=()).cleaned(), sizes


def _list_constituents(
    leader: Int[Array, "*batch slots"], jet_leader: Int[Array, "*batch jets"], length: int
) -> tuple[Int[Array, "*batch jets length"], Int[Array, "*batch jets"]]:
    """Return the first `length` indices whose `leader` is each `jet_leader`, and their count."""
    slots = leader.shape[-1]
    index = lax.broadcasted_iota(jnp.int32, leader.shape, leader.ndim - 1)
    keys = lax.sort(leader * slots + index, is_stable=False)
    search = jnp.vectorize(
        partial(jnp.searchsorted, method="scan_unrolled"), signature="(n),(m)->(m)"
    )
    starts, ends = (search(keys, x * slots) for x in (jet_leader, jet_leader + 1))
    offsets = lax.broadcasted_iota(starts.dtype, (*starts.shape, length), starts.ndim)
    keys = jnp.take_along_axis(keys[..., None, :], starts[..., None] + offsets, -1, mode="clip")
    return keys % slots, ends - starts


def trim(
    jets: Jets,
    radius: ArrayLike = 0.2,
    fraction: ArrayLike = 0.05,
    algorithm: Algorithm = "kt",
    *,
    tree: Tree | None = None,
) -> Jets:
    """Trim jets: remove the subjets with less than `fraction` of the jet's pT (arXiv:0912.1342).

    Args:
        jets: jets of any batch shape.
        radius: the subjet radius.
        fraction: the minimum ratio of a subjet's pT to the jet's.
        algorithm: as for `cluster`.
        tree: as for `inclusive_jets`.

    Returns:
        `jets`, with the removed constituents masked.

    >>> jets = Jets.from_ptetaphim([3.0, 100.0, 50.0, 3.0], [-0.7, 0.0, 0.3, 0.1], 0.0)
    >>> trim(jets).mask.tolist()
    [False, True, True, True]
    """
    return _trim_subjets(jets, resolve_tree(jets, tree, algorithm, radius=radius), fraction)


@cached_jit()
def _trim_subjets(jets: Jets, tree: Tree, fraction: ArrayLike) -> Jets:
    leader, _, pt = _sum_clusters(jets, tree)
    return jets.where(
        gather_constituents(pt, leader) >= jnp.asarray(fraction, pt.dtype) * jets.pt[..., None]
    )


def filter(
    jets: Jets,
    radius: ArrayLike = 0.3,
    n: int = 3,
    algorithm: Algorithm = "ca",
    *,
    tree: Tree | None = None,
) -> Jets:
    """Filter jets: remove all but the `n` hardest subjets (arXiv:0802.2470).

    Args:
        jets: jets of any batch shape.
        radius: the subjet radius.
        n: the number of subjets to retain.
        algorithm: as for `cluster`.
        tree: as for `inclusive_jets`.

    Returns:
        `jets`, with the removed constituents masked.

    >>> jets = Jets.from_ptetaphim([3.0, 100.0, 50.0, 3.0], [-0.7, 0.0, 0.4, 0.1], 0.0)
    >>> filter(jets, n=1).mask.tolist()
    [False, True, False, True]
    """
    check_minimum("n", n, 1)
    return _filter_subjets(jets, resolve_tree(jets, tree, algorithm, radius=radius), n)


@cached_jit("n")
def _filter_subjets(jets: Jets, tree: Tree, n: int) -> Jets:
    leader, _, pt = _sum_clusters(jets, tree)
    return jets.where((leader[..., None, :] == _find_hardest(pt, n)[..., None]).any(axis=-2))


def _sum_clusters(jets: Jets, tree: Tree) -> tuple[Array, Array, Array]:
    """Return each constituent's leader, and its cluster's momentum and pT; -1 if it leads none."""
    leader = find_leaders(tree, tree.rank == 0)
    p4 = sum_by_group(lax.stop_gradient(jets.cleaned().p4), leader, jets.slots)
    is_leader = tree.parent == lax.broadcasted_iota(jnp.int32, leader.shape, leader.ndim - 1)
    return leader, p4, jnp.where(is_leader, kinematics.pt(p4), -1)


def _find_hardest(pt: Float[Array, "*batch slots"], count: int) -> Int[Array, "*batch count"]:
    """Return the indices of the `count` largest non-negative values, padded with -1."""
    pad_widths = [(0, 0)] * (pt.ndim - 1) + [(0, count)]
    values, indices = lax.top_k(jnp.pad(pt, pad_widths, constant_values=-1), count)
    return jnp.where(values >= 0, indices, -1)
