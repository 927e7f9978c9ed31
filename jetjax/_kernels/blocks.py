"""Splits a batch into blocks of jets of similar multiplicity, for kernels vectorized over jets."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jetjax._kernels.cpu_fusion import prevent_fusion
from jetjax._kernels.dispatch import has_symbolic_shape, select_implementation
from jetjax._kernels.memory import estimate_max_batch_size
from jetjax.errors import InputError
from jetjax.kinematics import AnyArray, namespace

# Jets per block on the CPU. With more, XLA splits the clustering loop's small operations among
# threads, and the synchronization costs more than the operations do.
CPU_BLOCK_SIZE = 176
TYPICAL_PADDED_LENGTH = 256  # longer jets are rare, and go in smaller blocks
MAX_PADDED_LENGTH = 16_384  # what `compute` pads the largest events that it accepts to
MAX_PAIRWISE_LENGTH = 4096  # for operations that store all pairs, or visit all triples
_SHORT_LENGTH = 32


def validate_padded_length(
    padded_length: int, operation: str, max_length: int = MAX_PAIRWISE_LENGTH
) -> None:
    """Raise `InputError` above `max_length`, for an `operation` of quadratic cost or more."""
    if isinstance(padded_length, int) and padded_length > max_length:  # it may be symbolic
        raise InputError(
            f"the jets are padded to {padded_length} constituents, and the limit for {operation} "
            f"is {max_length}; jetjax.compute removes excess padding, and grooming removes "
            "constituents"
        )


def map_blocks(kernel: Callable[..., Any], sizes: jax.Array, *arrays: Any) -> Any:
    """Call `map_sorted_blocks` with the block size that suits the platform."""
    if has_symbolic_shape(sizes) or len(sizes) <= CPU_BLOCK_SIZE:
        return kernel(*arrays)
    return select_implementation(
        sizes,
        *arrays,
        reference=partial(map_within_memory, kernel),
        cpu=partial(map_sorted_blocks, kernel, CPU_BLOCK_SIZE),
    )


def map_within_memory(kernel: Callable[..., Any], sizes: jax.Array, *arrays: Any) -> Any:
    """Call `map_sorted_blocks` with the largest blocks that fit an accelerator's memory."""
    if has_symbolic_shape((sizes, arrays)):
        return kernel(*arrays)
    jitted = jax.jit(kernel)  # so that it is not traced again if all the jets fit
    block_size = estimate_max_batch_size(jitted.trace(*arrays).jaxpr, len(sizes))
    return map_sorted_blocks(jitted, block_size, sizes, *arrays)


def map_sorted_blocks(
    kernel: Callable[..., Any], max_block_size: int, sizes: jax.Array, *arrays: Any
) -> Any:
    """Return `kernel(*arrays)`, computed on blocks of jets of similar `sizes`."""
    if has_symbolic_shape((sizes, arrays)) or len(sizes) <= max_block_size:
        return kernel(*arrays)
    jet_count = len(sizes)
    block_count = -(-jet_count // max_block_size)
    order = jnp.argsort(sizes, descending=True)
    rows = jnp.pad(order, (0, -jet_count % block_count), mode="edge").reshape(block_count, -1)
    outputs = jax.lax.map(lambda block: kernel(*jax.tree.map(lambda x: x[block], arrays)), rows)
    inverse_order = jnp.zeros_like(order).at[order].set(jnp.arange(jet_count, dtype=order.dtype))
    return jax.tree.map(lambda x: x.reshape(rows.size, *x.shape[2:])[inverse_order], outputs)


def skip_trailing_padding(
    function: Callable[..., Any], last_index: jax.Array, values: jax.Array
) -> Any:
    """Return `function(last_index, values)`, on only the first entries if that suffices on a CPU.

    `values` (..., length, k) and the results (..., length) must be zero beyond `last_index`.
    """

    def call_on_prefix(last_index: jax.Array, values: jax.Array) -> Any:
        padding = [(0, 0)] * (values.ndim - 2) + [(0, values.shape[-2] - _SHORT_LENGTH)]
        results = prevent_fusion(partial(function, last_index), values[..., :_SHORT_LENGTH, :])
        return jax.tree.map(lambda x: jnp.pad(x, padding), results)

    def call_on_cpu(last_index: jax.Array, values: jax.Array) -> Any:
        if values.shape[-2] <= 2 * _SHORT_LENGTH:
            return function(last_index, values)
        is_long = reduce_any(last_index >= _SHORT_LENGTH)
        return jax.lax.cond(is_long, function, call_on_prefix, last_index, values)

    return select_implementation(last_index, values, reference=function, cpu=call_on_cpu)


@custom_vmap
def reduce_any(flags: jax.Array) -> jax.Array:
    """Return `flags.any()`, across `vmap` too, so that a `cond` on it remains a real branch."""
    return flags.any()


@reduce_any.def_vmap
def _(size: int, is_mapped: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return reduce_any(flags), False


def compute_extents(mask: AnyArray) -> AnyArray:
    """Return each jet's index of its last constituent plus one, or 0 for an empty jet."""
    xp = namespace(mask)
    counts = xp.broadcast_to(xp.arange(1, mask.shape[-1] + 1, dtype=xp.int32), mask.shape)
    return xp.where(mask, counts, 0).max(axis=-1, initial=0)
