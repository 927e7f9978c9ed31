"""Batches that are split into length buckets, as nets see them.

A net with the attribute `accepts_buckets = True` is called with a list that has the inputs of each
bucket, and returns the outputs of all their jets in that order. It runs per-particle layers once on
the concatenation of the buckets. Padding rows reach it as jets without particles.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax


def list_buckets[Inputs](inputs: Inputs | list[Inputs]) -> list[Inputs]:
    """Return the inputs of each bucket. A padded batch is a single bucket."""
    return inputs if isinstance(inputs, list) else [inputs]


class BucketLayout(NamedTuple):
    """Converts between one array per bucket, and one array with a row per particle.

    Attributes:
        shapes: the (jet_count, length) of each bucket.

    >>> layout = BucketLayout(((3, 2), (1, 5)))
    >>> layout.concatenate([jnp.ones((3, 2, 7)), jnp.ones((1, 5, 7))]).shape
    (11, 7)
    """

    shapes: tuple[tuple[int, int], ...]

    @classmethod
    def from_arrays(cls, arrays: Sequence[Array]) -> Self:
        """Return the layout of one array per bucket.

        Args:
            arrays: each of shape (jet_count, length, ...).

        Returns:
            The layout.
        """
        return cls(tuple((x.shape[0], x.shape[1]) for x in arrays))

    @property
    def jet_count(self) -> int:
        """The number of jets in all buckets."""
        return sum(jet_count for jet_count, _ in self.shapes)

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        """Join the buckets.

        Args:
            arrays: one per bucket, of shape (jet_count, length, ...).

        Returns:
            An array of shape (row_count, ...), with a row for each particle or padding.
        """
        return jnp.concatenate([lax.collapse(x, 0, 2) for x in arrays])

    def split(self, rows: Array, axis: int = 0) -> list[Array]:
        """Invert `concatenate`.

        Args:
            rows: shape (row_count, ...).
            axis: the axis of the rows, if it is not the first.

        Returns:
            One array per bucket, of shape (jet_count, length, ...).
        """
        axis %= rows.ndim
        parts = _split_rows(rows, [jet_count * length for jet_count, length in self.shapes], axis)
        return [
            x.reshape(*x.shape[:axis], *shape, *x.shape[axis + 1 :])
            for x, shape in zip(parts, self.shapes, strict=True)
        ]

    def split_jets(self, values: Array) -> list[Array]:
        """Split per-jet values by bucket.

        Args:
            values: an array with one row per jet.

        Returns:
            One array per bucket, of shape (jet_count, ...).
        """
        return _split_rows(values, [jet_count for jet_count, _ in self.shapes])


def _split_rows(rows: Array, counts: list[int], axis: int = 0) -> list[Array]:
    return [rows] if len(counts) == 1 else jnp.split(rows, list(accumulate(counts[:-1])), axis)
