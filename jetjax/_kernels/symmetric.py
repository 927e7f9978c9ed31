"""Converts between symmetric arrays of pairs and lists that have each unordered pair once."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jetjax._kernels.chunks import take_rows
from jetjax._kernels.cpu_fusion import prevent_fusion
from jetjax._kernels.dispatch import has_symbolic_shape, select_implementation


def list_unordered_pairs(
    pairs: Float[Array, "jets length length width"],
    mask: Bool[Array, "jets length"],
    include_diagonal: bool = True,
) -> tuple[Float[Array, "jets pairs width"], Bool[Array, "jets pairs"]]:
    """Return a list of pairs, and a mask that has each real pair once."""
    pair_mask = jnp.tril(mask[:, :, None] & mask[:, None], 0 if include_diagonal else -1)
    if has_symbolic_shape(mask):
        return lax.collapse(pairs, 1, 3), lax.collapse(pair_mask, 1, 3)
    rows, columns = np.tril_indices(mask.shape[1])
    return _materialize_array(pairs)[:, rows, columns], pair_mask[:, rows, columns]


def expand_unordered_pairs(
    values: Float[Array, "jets pairs width"], length: int
) -> Float[Array, "jets width length length"]:
    """Invert `list_unordered_pairs`, and move the last axis before those of the pairs."""
    if has_symbolic_shape(values):
        return values.reshape(values.shape[0], length, length, -1).transpose(0, 3, 1, 2)
    rows, columns = np.tril_indices(length)
    pair_index = np.zeros((length, length), np.int32)
    pair_index[rows, columns] = pair_index[columns, rows] = np.arange(len(rows))
    jet_count, pair_count, _ = values.shape
    indices = jnp.arange(jet_count, dtype=jnp.int32)[:, None, None] * pair_count + pair_index[None]
    expanded = _materialize_array(take_rows(lax.collapse(values, 0, 2), indices))
    return _materialize_array(expanded.transpose(0, 3, 1, 2))


def _materialize_array(values: Array) -> Array:
    """Keep XLA's CPU back end from fusing across `values`, into loops that it cannot vectorize."""
    cpu = partial(prevent_fusion, lambda x: x)
    return select_implementation(values, reference=lambda x: x, cpu=cpu)
