"""Splitting a padded batch into its length buckets, and handling its padding rows."""

from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jetjax._kernels.blocks import compute_extents
from jetjax.data.jets import Jets


class Partition(NamedTuple):
    """The assignment of a batch's rows to its buckets. The default is one bucket, uncropped.

    Attributes:
        buckets: the (jet_count, length) of each bucket, by increasing length.
        order: the row indices by increasing extent.
        fits: whether each row of `order` fits its bucket.
    """

    buckets: tuple[tuple[int, int], ...] = ()
    order: Any = None
    fits: Any = None

    @classmethod
    def from_inputs(cls, inputs: Any, crop: bool, row_mask: Array | None = None) -> Self:
        """Return the partition of `inputs`, if `crop` and they are `Jets` with valid `buckets`."""
        if not (crop and isinstance(inputs, Jets) and inputs.buckets):
            return cls()
        jet_counts, lengths = zip(*inputs.buckets, strict=True)
        if sum(jet_counts) != inputs.mask.shape[0]:
            return cls()
        extents = compute_extents(inputs.mask)
        if row_mask is not None:
            extents = jnp.where(row_mask, extents, 0)
        sorted_extents, order = lax.sort_key_val(extents, jnp.arange(len(extents), dtype=jnp.int32))
        buckets = tuple(bucket for bucket in inputs.buckets if bucket[0])
        return cls(buckets, order, sorted_extents <= np.repeat(lengths, jet_counts))

    def sort_rows[Tree](self, tree: Tree) -> Tree:
        """Put the rows of each leaf of `tree` in the order of the buckets."""
        return jax.tree.map(lambda x: jnp.asarray(x)[self.order], tree) if self.buckets else tree

    def split(self, inputs: Any) -> list[Any]:
        """Return the rows of each bucket, cropped to its length."""
        if not self.buckets:
            return [replace(inputs, buckets=()) if isinstance(inputs, Jets) else inputs]
        lengths = [length for _, length in self.buckets]
        return list(map(crop_jets, self.split_rows(inputs), lengths, strict=True))

    def split_rows[Tree](self, tree: Tree) -> list[Tree]:
        """Return the rows of `tree` that belong to each bucket."""
        if not self.buckets:
            return [tree]
        parts = jnp.split(self.order, list(accumulate(count for count, _ in self.buckets[:-1])))
        return [jax.tree.map(lambda x, rows=rows: jnp.asarray(x)[rows], tree) for rows in parts]

    def restore_rows[Tree](self, outputs: Tree) -> Tree:
        """Invert `sort_rows`. The outputs of a jet that was truncated become NaN."""
        if not self.buckets:
            return outputs
        inverse_order = jnp.argsort(self.order)
        # A factor, unlike `where`, makes the gradients NaN too.
        factors = jnp.where(self.fits, 1.0, jnp.nan)
        return jax.tree.map(
            lambda x: (x * _expand_to(factors, x).astype(x.dtype))[inverse_order], outputs
        )


def clear_padding_rows[Tree](inputs: Tree, row_mask: Array) -> Tree:
    """Set each leaf of `inputs` to 0 in the rows where `row_mask` is false."""
    return jax.tree.map(lambda x: jnp.where(_expand_to(row_mask, x), x, jnp.zeros_like(x)), inputs)


def fill_padding_rows[Tree](inputs: Tree, row_mask: Array, axis_name: str | None) -> Tree:
    """Copy a real row to the padding rows, because features of an empty jet may not be finite."""

    def take_real_row(tree: Any, is_real: Array) -> Any:
        return jax.tree.map(lambda x: jnp.asarray(x)[is_real.argmax()], tree)

    row = take_real_row(inputs, row_mask)
    if axis_name is not None:  # a device may have only padding
        row = take_real_row(*lax.all_gather((row, row_mask.any()), axis_name))
    return jax.tree.map(lambda x, y: jnp.where(_expand_to(row_mask, x), x, y[None]), inputs, row)


def crop_jets(jets: Jets, length: int) -> Jets:
    """Return the first `length` entries of the constituent axis."""
    return replace(jets.map_constituents(lambda x: x[:, :length]), buckets=())


def _expand_to(per_row: Array, values: Array) -> Array:
    return jnp.expand_dims(per_row, range(1, values.ndim))
