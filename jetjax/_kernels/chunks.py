"""Maps a function over rows; on the CPU in chunks that fit the cache, and skipping the padding."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool

from jetjax._kernels.blocks import reduce_any
from jetjax._kernels.dispatch import has_symbolic_shape, select_implementation

# Values per chunk. A power of two would make XLA's transposes conflict in the cache.
_CHUNK_VALUES = 7 * 2**14
_MAX_CHUNK_SIZE = 112


class RowChunks(NamedTuple):
    """A packed order of rows: a whole number of chunks, with all padding last on the CPU.

    Attributes:
        row_mask: false for padding, in the original order.
        chunk_size: the number of rows per chunk.
    """

    row_mask: Bool[Array, "rows"]
    chunk_size: int

    @classmethod
    def from_mask(cls, row_mask: Array, values_per_row: int) -> Self:
        """Choose the chunk size for a function whose largest array has `values_per_row`."""
        if has_symbolic_shape(row_mask):
            return cls(row_mask, 1)
        return cls(row_mask, max(1, min(_CHUNK_VALUES // values_per_row, _MAX_CHUNK_SIZE)))

    def pack(self, rows: Array) -> Array:
        """Put `rows` in the packed order."""
        return _permute_on_cpu(self._pad(self.row_mask), self._pad(rows), inverse=False)

    def unpack(self, rows: Array) -> Array:
        """Invert `pack`."""
        rows = _permute_on_cpu(self._pad(self.row_mask), rows, inverse=True)
        return rows[: self.row_mask.shape[0]]

    def map(self, function: Callable[..., Any], *arrays: Array) -> Any:
        """Return `function(*arrays)` for packed `arrays`, with finite values in the padding.

        `function` must treat each row independently. It may return a pytree, and each leaf is
        concatenated over the chunks.
        """

        def apply_on_cpu(*arrays: Array) -> Any:
            # Recomputing elementwise operations in the cache is faster than storing them.
            policy = jax.checkpoint_policies.dots_saveable
            outputs = self._map_nonempty_chunks(function, policy, *arrays)
            return jax.tree.map(lambda x: lax.collapse(x, 0, 2), outputs)

        return select_implementation(*arrays, reference=function, cpu=apply_on_cpu)

    def map_and_sum(
        self, function: Callable[..., tuple[Array, Array]], *arrays: Array
    ) -> tuple[Array, Array]:
        """Call `map` for a narrow `function` that returns rows, and sums over its real rows.

        The CPU's backward pass recomputes the matrix products too, which is faster at that width.
        """

        def apply_on_cpu(*arrays: Array) -> tuple[Array, Array]:
            rows, sums = self._map_nonempty_chunks(function, None, *arrays)
            return lax.collapse(rows, 0, 2), sums.sum(axis=0)

        return select_implementation(*arrays, reference=function, cpu=apply_on_cpu)

    def _pad(self, rows: Array) -> Array:
        padding = -rows.shape[0] % self.chunk_size
        return jnp.pad(rows, [(0, padding)] + [(0, 0)] * (rows.ndim - 1)) if padding else rows

    def _map_nonempty_chunks(
        self, function: Callable[..., Any], policy: Any, *arrays: Array
    ) -> Any:
        """Stack the outputs of each chunk. `policy` selects what the backward pass stores."""
        jitted = jax.jit(function)  # so that it is traced once

        def return_zeros(*chunks: Array) -> Any:
            return jax.tree.map(jnp.zeros_like, jitted.eval_shape(*chunks))

        @partial(jax.checkpoint, prevent_cse=False, policy=policy)
        def process_chunk(inputs: tuple[Array, list[Array]]) -> Any:
            start, chunks = inputs
            return lax.cond(reduce_any(start < row_count), jitted, return_zeros, *chunks)

        row_count = self.row_mask.sum()
        starts = jnp.arange(0, len(arrays[0]), self.chunk_size)
        chunks = [x.reshape(len(starts), self.chunk_size, *x.shape[1:]) for x in arrays]
        return lax.map(process_chunk, (starts, chunks))


def take_rows(table: Array, indices: Array) -> Array:
    """Return `table[indices]`, for `indices` that are in bounds and not negative."""
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _permute_on_cpu(row_mask: Array, rows: Array, inverse: bool) -> Array:
    def permute(row_mask: Array, rows: Array) -> Array:
        packed_indices = _compute_packed_indices(row_mask)
        if inverse:
            return take_rows(rows, packed_indices)
        return jnp.zeros_like(rows).at[packed_indices].set(rows, unique_indices=True)

    return select_implementation(row_mask, rows, reference=lambda _, rows: rows, cpu=permute)


@jax.jit
def _compute_packed_indices(row_mask: Array) -> Array:
    return jnp.where(row_mask, row_mask.cumsum() - 1, len(row_mask) - (~row_mask).cumsum())
