"""Particle clouds: constituents relative to the jet axis, the inputs of particle-level nets."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jetjax import kinematics
from jetjax._compile import cached_jit
from jetjax._kernels.loops import repeat_with_limit
from jetjax.data.jets import Jets
from jetjax.errors import check_choice
from jetjax.features.clustering import cluster, gather_constituents

Order = Literal["pt", "fastjet"]

_LOG_FLOOR = 1e-6  # keeps a logarithm finite, and insensitive to rounding in the angles
_VERTEX_SCALE = 0.1  # mm; approximately a tracker's vertex resolution


class Cloud(NamedTuple):
    """Sorted constituents, followed by padding.

    Attributes:
        values: (z, d_eta, d_phi), and for tracks (charge, vertex x, y, z) too; 0 in the padding.
        mask: false in the padding.
        indices: each particle's constituent index in the input jets; -1 in the padding.
    """

    values: Float[Array, "*batch slots inputs"]
    mask: Bool[Array, "*batch slots"]
    indices: Int[Array, "*batch slots"]


@cached_jit("tracks", "align", "order")
def cloud(jets: Jets, tracks: bool = False, align: bool = True, order: Order = "pt") -> Cloud:
    """Each constituent's pT fraction z, and its offsets from the jet axis in eta and phi.

    Args:
        jets: jets of any batch shape.
        tracks: select the charged particles, and append their charge and vertex. The vertex is
            rotated with the jet to phi = 0, and compressed as asinh(x / 0.1 mm) / 5.
        align: rotate the jet, by at most pi / 2, so that the direction that maximises
            sum z |cos(angle to it)| lies along eta (arXiv:1911.02020).
        order: by decreasing "pt", or as "fastjet" lists the constituents of an anti-kT jet.

    Returns:
        A `Cloud` whose values have shape (*batch, slots, 3), or (*batch, slots, 7) with `tracks`.

    >>> cloud(Jets.from_ptetaphim([25.0, 75.0], [0.3, -0.1], [0.0, 0.0])).indices.tolist()
    [1, 0]
    """
    check_choice("order", order, ("pt", "fastjet"))
    jets = jets.cleaned()
    z, x, y = jnp.unstack(compute_relative_coordinates(jets), axis=-1)
    columns, mask = [z, *(_align_coordinates(z, x, y) if align else (x, y))], jets.mask
    if tracks:
        columns += jnp.unstack(compute_track_inputs(jets, by="a cloud of tracks"), axis=-1)
        mask &= jets.charge != 0
    # Sort by pT first, so that FastJet's order is also independent of the input order.
    indices = _argsort_keys(jnp.where(mask, -z, jnp.inf))
    if order == "fastjet":
        p4 = jnp.take_along_axis(jets.p4, indices[..., None], axis=-2)
        indices = gather_constituents(
            indices, _compute_fastjet_order(Jets(p4, gather_constituents(mask, indices)))
        )
    mask = gather_constituents(mask, indices)
    values = jnp.take_along_axis(
        jnp.stack(columns, axis=-1, dtype=z.dtype), indices[..., None], axis=-2
    )
    return Cloud(jnp.where(mask[..., None], values, 0), mask, jnp.where(mask, indices, -1))


def compute_relative_coordinates(jets: Jets) -> Float[Array, "*batch slots 3"]:
    """Return (z, d_eta, d_phi) in the input order, without alignment; 0 in the padding."""
    p4 = jets.cleaned().p4
    z = kinematics.safe_divide(kinematics.pt(p4), jets.pt[..., None])
    d_eta = kinematics.eta(p4) - jets.eta[..., None]
    d_phi = kinematics.delta_phi(kinematics.phi(p4), jets.phi[..., None])
    return jnp.where(jets.mask[..., None], jnp.stack([z, d_eta, d_phi], axis=-1), 0)


def compute_track_inputs(jets: Jets, by: str) -> Float[Array, "*batch slots 4"]:
    """Return the charge and the rotated, compressed vertex in the input order; 0 for neutrals."""
    jets.require("charge", "vertex", by=by)
    jets = jets.cleaned()
    charge = jnp.asarray(jets.charge)
    vx, vy, vz = jnp.unstack(jnp.asarray(jets.vertex), axis=-1)
    vertex = *_rotate_coordinates(vx, vy, jets.phi[..., None]), vz
    values = jnp.stack([charge, *(jnp.arcsinh(v / _VERTEX_SCALE) / 5 for v in vertex)], axis=-1)
    return jnp.where(charge[..., None] != 0, values, 0)


def compute_log_inputs(particles: Float[Array, "*batch 3"]) -> Float[Array, "*batch 5"]:
    """Map (z, d_eta, d_phi) to z, d_eta, d_phi, ln z and ln dR, each scaled to order 1."""
    z, x, y = jnp.unstack(particles, axis=-1)
    logs = (_compute_floored_log(z) + 5) / 1.6, _compute_floored_log(x**2 + y**2) / 2 + 1.6
    return jnp.stack([5 * z, 3 * x, 3 * y, *logs], axis=-1)


def compute_log_pair_inputs(first: Array, second: Array) -> Float[Array, "*batch 4"]:
    """Map two (z, d_eta, d_phi) to ln dR, ln kT, ln z and ln m^2, each scaled to order 1.

    kT and m are fractions of the jet's pT. All four are symmetric in the two particles.
    """
    (z1, x1, y1), (z2, x2, y2) = (jnp.unstack(x, axis=-1) for x in (first, second))
    log_angle = _compute_floored_log((x1 - x2) ** 2 + (y1 - y2) ** 2) / 2
    log_z1, log_z2 = _compute_floored_log(z1), _compute_floored_log(z2)
    log_softer = jnp.minimum(log_z1, log_z2)
    log_fraction = log_softer - _compute_floored_log(z1 + z2)
    log_mass_squared = log_z1 + log_z2 + 2 * log_angle
    columns = (
        log_angle + 1.2,
        (log_softer + log_angle + 7) / 1.5,
        (log_fraction + 2) / 1.3,
        (log_mass_squared + 13) / 3,
    )
    return jnp.stack(columns, axis=-1)


def _compute_floored_log(x: Array) -> Array:
    return jnp.log(x + _LOG_FLOOR)


def _argsort_keys(keys: Array) -> Array:
    return jnp.argsort(lax.stop_gradient(keys), axis=-1).astype(jnp.int32)


def _rotate_coordinates(x: Array, y: Array, angle: Array) -> tuple[Array, Array]:
    """Return the coordinates parallel and perpendicular to the direction `angle`."""
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return x * cos + y * sin, y * cos - x * sin


def _align_coordinates(z: Array, x: Array, y: Array) -> tuple[Array, Array]:
    # The direction is the longest sum of the vectors z (x, y) / r, each taken with either sign.
    # Once all are reflected into one half plane and sorted by angle, the sign changes only once.
    weight = kinematics.safe_divide(z, kinematics.safe_sqrt(x**2 + y**2))
    weight = jnp.where(y < 0, -weight, weight)
    order = _argsort_keys(kinematics.angle(jnp.where(y < 0, -x, x), abs(y)))
    cumulative_sums = [jnp.cumsum(gather_constituents(weight * v, order), axis=-1) for v in (x, y)]
    sums = [v[..., -1:] - 2 * v for v in cumulative_sums]
    longest = jnp.argmax(sums[0] ** 2 + sums[1] ** 2, axis=-1, keepdims=True)
    along, across = (gather_constituents(v, longest) for v in sums)
    return _rotate_coordinates(
        x, y, kinematics.angle(abs(along), jnp.where(along < 0, -across, across))
    )


def _compute_fastjet_order(jets: Jets) -> Array:
    """Return the order of `PseudoJet.constituents()`, which lists a merge's older input first."""
    tree = cluster(jets, "antikt")
    indices = lax.broadcasted_iota(jnp.int32, jets.mask.shape, jets.mask.ndim - 1)
    max_multiplicity = jets.multiplicity.max(initial=0).astype(jnp.int32)

    def take_max(is_member: Array, values: Array) -> Array:
        return jnp.where(is_member, values, -1).max(axis=-1, keepdims=True)

    def replay_merge(state: tuple[Array, ...]) -> tuple[Array, ...]:
        # For each constituent: its cluster's leader and creation time, and its position in it.
        step, leader, creation_time, position = state
        is_absorbed = (tree.rank == max_multiplicity - 1 - step) & (tree.rank > 0)
        parent = take_max(is_absorbed, tree.parent)
        in_softer, in_harder = leader == take_max(is_absorbed, indices), leader == parent
        softer_is_older = take_max(in_softer, creation_time) < take_max(in_harder, creation_time)
        in_older = jnp.where(softer_is_older, in_softer, in_harder)
        in_merged = in_softer | in_harder
        return (
            step + 1,
            jnp.where(in_merged, parent, leader),
            jnp.where(in_merged, jets.slots + step, creation_time),
            jnp.where(in_merged & ~in_older, position + take_max(in_older, position) + 1, position),
        )

    def has_merges_left(state: tuple[Array, ...]) -> Array:
        return state[0] < max_multiplicity - 1

    initial_state: tuple[Array, ...] = jnp.int32(0), indices, indices, jnp.zeros_like(indices)
    *_, position = repeat_with_limit(jets.slots, has_merges_left, replay_merge, initial_state)
    return _argsort_keys(jnp.where(jets.mask, position, jets.slots))
