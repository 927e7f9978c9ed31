"""Data augmentation: pure functions of jets and a random key, for `Tagger(augment=...)`.

Each accepts any batch shape and works under `jit`, `vmap` and `grad`. Every jet gets its own random
numbers, which do not depend on the padded length. Set the parameters with `functools.partial`.
"""

from collections.abc import Callable
from dataclasses import replace
from math import prod

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jetjax import kinematics
from jetjax.data.jet_collections import Collections
from jetjax.data.jets import Jets
from jetjax.errors import InputError

__all__ = [
    "augment_batch",
    "compose_augmentations",
    "drop_constituents",
    "rotate_jets",
    "smear_constituents",
]

Augmentation = Callable[[Jets, Array], Jets]


def rotate_jets(jets: Jets, key: Array) -> Jets:
    """Rotate each jet about its own axis, by a uniformly random angle.

    The rotation is made in the frame that is boosted along the beam to the jet's rapidity. It
    preserves the jet's four-momentum and all invariant masses, and for a narrow jet it is a
    rotation in the plane of rapidity and azimuth. Vertices and further collections are rotated too;
    extras, such as impact parameters, are not.

    Args:
        jets: of any batch shape.
        key: a JAX random key.

    Returns:
        The rotated jets.

    >>> jets = Jets.from_ptetaphim([100.0, 100.0], [0.2, -0.2], [0.0, 0.0])
    >>> [round(float(x.mass), 2) for x in (jets, rotate_jets(jets, jax.random.key(0)))]
    [40.27, 40.27]
    """
    jets = jets.cleaned()
    total = jets.total_p4[..., None, :]
    rapidity, phi = kinematics.rapidity(total), kinematics.phi(total)
    angle = 2 * jnp.pi * _draw_per_jet(jets, key, lambda key: jax.random.uniform(key, (1,)))
    cos, sin = jnp.cos(angle).astype(phi.dtype), jnp.sin(angle).astype(phi.dtype)

    def rotate_vectors(vectors: Array) -> Array:
        # In this frame the jet points along x.
        centered = Jets(vectors, jnp.ones(vectors.shape[:-1], bool)).shifted(0.0, -rapidity, -phi)
        x, y, z, t = jnp.unstack(centered.p4, axis=-1)
        rotated = jnp.stack([x, y * cos - z * sin, z * cos + y * sin, t], axis=-1)
        return replace(centered, p4=rotated).shifted(0.0, rapidity, phi).p4

    def rotate_collection(entries: Jets) -> Jets:
        vertex = entries.vertex
        if vertex is not None:  # as if it was reached at the speed of light
            time = kinematics.safe_sqrt((vertex**2).sum(axis=-1, keepdims=True))
            vertex = rotate_vectors(jnp.concatenate([vertex, time], axis=-1))[..., :3]
        return replace(entries, p4=rotate_vectors(entries.p4), vertex=vertex)

    collections = {name: rotate_collection(x) for name, x in jets.collections.items()}
    return replace(rotate_collection(jets), collections=Collections(collections))


def smear_constituents(
    jets: Jets, key: Array, pt_resolution: ArrayLike = 0.05, angle_resolution: ArrayLike = 0.01
) -> Jets:
    """Add Gaussian noise to each constituent's ln pT, rapidity and azimuth.

    Args:
        jets: of any batch shape.
        key: a JAX random key.
        pt_resolution: the standard deviation in ln pT. The whole four-momentum is scaled.
        angle_resolution: that in rapidity and in azimuth. Either may have the shape of
            `jets.mask`, for a resolution that depends on the constituent.

    Returns:
        The smeared jets.
    """
    noise = _draw_per_constituent(jets, key, lambda key: jax.random.normal(key, (3,)))
    log_pt, rapidity, phi = jnp.unstack(noise, axis=-1)
    shifts = log_pt * pt_resolution, rapidity * angle_resolution, phi * angle_resolution
    smeared = jets.shifted(*(jnp.where(jets.mask, shift, 0) for shift in shifts))
    return replace(jets.cleaned(), p4=smeared.p4)


def drop_constituents(jets: Jets, key: Array, rate: ArrayLike = 0.05) -> Jets:
    """Remove constituents at random. The hardest is retained, so no jet becomes empty.

    Args:
        jets: of any batch shape.
        key: a JAX random key.
        rate: the probability of removal, from 0 to 1. It may have the shape of `jets.mask`.

    Returns:
        The jets, with the removed constituents masked.
    """
    if isinstance(rate, int | float) and not 0 <= rate <= 1:
        raise InputError(f"`rate` must be from 0 to 1, got {rate}")
    pt_squared = kinematics.pt_squared(jets.cleaned().p4)
    is_hardest = jax.nn.one_hot(pt_squared.argmax(axis=-1), jets.slots, dtype=bool)
    return jets.where(is_hardest | (_draw_per_constituent(jets, key, jax.random.uniform) >= rate))


def compose_augmentations(*augmentations: Augmentation) -> Augmentation:
    """Combine augmentations into one.

    Args:
        augmentations: functions of jets and a key.

    Returns:
        A function of jets and a key that applies them in order, with independent keys.
    """

    def apply_augmentations(jets: Jets, key: Array) -> Jets:
        for index, augmentation in enumerate(augmentations):
            jets = augmentation(jets, jax.random.fold_in(key, index))
        return jets

    return apply_augmentations


NAMED_AUGMENTATIONS = {
    "rotate": rotate_jets,
    "smear": smear_constituents,
    "drop": drop_constituents,
}


def augment_batch(augmentation: Augmentation, jets: Jets, key: Array, indices: Array) -> Jets:
    """Augment each jet with its own key, so that the result is the same on any number of devices.

    Args:
        augmentation: a function of jets and a key. It gets batches of one jet, and must return the
            same shapes. It may mask constituents, but not move any behind a jet's last.
        jets: `batch.jets`, or one device's shard of it.
        key: the random key of this step, which is equal on all devices.
        indices: `batch.indices`, each jet's index in the whole batch.

    Returns:
        The augmented jets, with the `buckets` of `jets`.
    """

    def augment_jet(jet: Jets, index: Array) -> Jets:
        result = augmentation(jet, jax.random.fold_in(key, index))
        if not isinstance(result, Jets) or result.mask.shape != jet.mask.shape:
            raise InputError(
                f"`augment` must return Jets of the same shape: it got {jet} and returned {result}"
            )
        return result

    single_jets = jax.tree.map(lambda x: x[:, None], replace(jets, buckets=()))
    augmented = jax.tree.map(lambda x: x[:, 0], jax.vmap(augment_jet)(single_jets, indices))
    return replace(augmented, buckets=jets.buckets)


def _draw_per_jet(jets: Jets, key: Array, draw: Callable[[Array], Array]) -> Array:
    """Return `draw(key)` with one key per jet, behind the batch axes of `jets`."""
    values = _draw_per_index(prod(jets.batch_shape), key, draw)
    return values.reshape(jets.batch_shape + values.shape[1:])


def _draw_per_constituent(jets: Jets, key: Array, draw: Callable[[Array], Array]) -> Array:
    return _draw_per_jet(jets, key, lambda key: _draw_per_index(jets.slots, key, draw))


def _draw_per_index(count: int, key: Array, draw: Callable[[Array], Array]) -> Array:
    """Stack `count` draws. Unlike with one draw of that shape, none can depend on `count`."""
    return jax.vmap(lambda index: draw(jax.random.fold_in(key, index)))(jnp.arange(count))
