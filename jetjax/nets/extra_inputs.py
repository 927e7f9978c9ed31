"""Additional inputs of a particle-level net: numbers, categories and further collections.

A group is the particles or one collection. Its dict has a "mask", and may have "numbers" of shape
(jets, slots, count) and integer "categories" of shape (jets, slots, count), in which 1 is the first
category and 0 is an unknown one. The particles' group is the net's own dict, whose "collections"
has the other groups by name. They are joined after the particles, in the order of their names.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jetjax.nets.buckets import BucketLayout
from jetjax.nets.dense import DenseNet

_MAX_EMBEDDING_WIDTH = 8
_GROUP_KEYS = "numbers", "categories", "collections"


class GroupSizes(NamedTuple):
    """The count of a group's numbers, and the size of each of its categorical inputs.

    Attributes:
        number_count: the size of the last axis of the group's "numbers".
        category_counts: the number of categories in each column of its "categories".
    """

    number_count: int = 0
    category_counts: tuple[int, ...] = ()

    @property
    def width(self) -> int:
        """The number of values per entry, with the categories embedded."""
        return self.number_count + sum(map(_get_embedding_width, self.category_counts))


class ExtraSizes(NamedTuple):
    """The sizes of the particles' additional inputs, and of each collection's inputs.

    Attributes:
        particles: the sizes of the entries "numbers" and "categories" of a net's inputs.
        collections: those of each dict in its entry "collections", which also has a "mask". The
            collections follow the particles, in the order of their names.
    """

    particles: GroupSizes = GroupSizes()
    collections: Mapping[str, GroupSizes] = MappingProxyType({})


NO_EXTRAS = ExtraSizes()


def _get_embedding_width(category_count: int) -> int:
    return min(category_count, _MAX_EMBEDDING_WIDTH)


class GroupEncoder(nnx.Module):
    """Concatenates a group's numbers and a learned vector for each of its categories."""

    def __init__(self, sizes: GroupSizes, *, rngs: nnx.Rngs) -> None:
        shapes = [(count, _get_embedding_width(count)) for count in sizes.category_counts]
        self.tables = nnx.List(
            nnx.Param(jax.random.normal(rngs.params(), shape, jnp.float32)) for shape in shapes
        )

    def __call__(
        self, group: Mapping[str, Any], values: Array | None = None
    ) -> Float[Array, "jets slots width"]:
        """Return `values`, if any, followed by the numbers and embeddings of `group`."""
        parts = [x for x in (values, group.get("numbers")) if x is not None]
        for index, table in enumerate(self.tables):
            # The gradient of a gather would be a scatter, whose order of summation may vary.
            one_hot = jax.nn.one_hot(group["categories"][..., index] - 1, table.shape[0])
            parts.append(one_hot.astype(table.dtype) @ table[...])
        return jnp.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]


class ExtraInputs(nnx.Module):
    """The encoder of each group, and the embedding of each collection. Without extras it is empty.

    Args:
        sizes: the additional inputs.
        create_embedding: builds a module like the net's particle embedding, given its input width.
        rngs: seeds the initial weights.
    """

    def __init__(
        self, sizes: ExtraSizes, create_embedding: Callable[[int], nnx.Module], *, rngs: nnx.Rngs
    ) -> None:
        collections = sorted(sizes.collections.items())
        self.particle_encoder = GroupEncoder(sizes.particles, rngs=rngs)
        self.encoders = nnx.Dict({name: GroupEncoder(x, rngs=rngs) for name, x in collections})
        self.collections = nnx.Dict({name: create_embedding(x.width) for name, x in collections})

    def iterate_groups(
        self, particle_embedding: Any, buckets: Sequence[dict]
    ) -> Iterator[tuple[Any, list[Array], Sequence[dict]]]:
        """Yield each group's embedding, and its encoded values and its dict in each bucket."""
        values = [self.particle_encoder(bucket, bucket["particles"]) for bucket in buckets]
        yield particle_embedding, values, buckets
        for name in sorted(self.collections):
            groups = [bucket["collections"][name] for bucket in buckets]
            yield self.collections[name], list(map(self.encoders[name], groups)), groups

    def join_groups(self, particle_embedding: Any, buckets: Sequence[dict]) -> list[dict]:
        """Embed each group, and append each jet's collections to its particles.

        Args:
            particle_embedding: a `DenseNet`, a module that takes rows and their mask, or None.
            buckets: the net's inputs for each bucket.

        Returns:
            The inputs for each bucket, with the joined sequence as "particles" and "mask".
        """
        embedded, masks = [], []
        for embedding, values, groups in self.iterate_groups(particle_embedding, buckets):
            masks.append([group["mask"] for group in groups])
            embedded.append(_apply_embedding(embedding, values, masks[-1]))
        return [
            {key: x for key, x in bucket.items() if key not in _GROUP_KEYS}
            | {
                "particles": jnp.concatenate([x[index] for x in embedded], axis=1),
                "mask": jnp.concatenate([x[index] for x in masks], axis=1),
            }
            for index, bucket in enumerate(buckets)
        ]


def _apply_embedding(embedding: Any, values: list[Array], masks: list[Array]) -> list[Array]:
    """Apply `embedding` once to the rows of all buckets, so that batch statistics cover them."""
    if embedding is None:
        return values
    layout = BucketLayout.from_arrays(masks)
    rows = layout.concatenate(values)
    if isinstance(embedding, DenseNet):
        return layout.split(embedding(rows))
    return layout.split(embedding(rows, layout.concatenate(masks)))
