"""A radix sort for the CPU, on which XLA sorts keys with values about ten times as slowly."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jetjax._kernels.batch_axes import map_batch_axes
from jetjax._kernels.cpu_fusion import compile_as_single_kernel
from jetjax._kernels.dispatch import select_implementation
from jetjax._kernels.rows import get_row, loop_over_range, set_row, to_bits

_DIGIT_BITS = 8


def argsort_non_negative(keys: Array) -> Array:
    """Return the stable order of non-negative floats along their last axis."""
    reference = partial(jnp.argsort, dtype=jnp.int32)
    cpu = compile_as_single_kernel(_argsort_rows)
    kernel = partial(select_implementation, reference=reference, cpu=cpu)
    return map_batch_axes(kernel, keys.shape[:-1], keys)


def _argsort_rows(keys: Array) -> Array:
    row_count, length = keys.shape

    def sort_row(row: Array, order: Array) -> Array:
        bits = to_bits(get_row(keys, row))
        entries = jnp.stack([bits, jnp.arange(length, dtype=bits.dtype)], axis=-1)
        entries, _ = sort_entries(entries, jnp.zeros_like(entries), jnp.int32(length))
        return set_row(order, row, entries[:, 1].astype(jnp.int32))

    return loop_over_range(row_count, sort_row, jnp.zeros(keys.shape, jnp.int32))


def sort_entries(entries: Array, scratch: Array, size: Array) -> tuple[Array, Array]:
    """Sort the first `size` rows (key, value) stably; also return the overwritten `scratch`."""

    def sort_by_digit(source: Array, destination: Array, digit_index: Array) -> Array:
        shift = (digit_index * _DIGIT_BITS).astype(source.dtype)

        def get_digit(index: Array) -> Array:
            return (get_row(source, index)[0] >> shift & 2**_DIGIT_BITS - 1).astype(jnp.int32)

        def count_digit(index: Array, counts: Array) -> Array:
            return set_row(counts, get_digit(index), get_row(counts, get_digit(index)) + 1)

        def add_count(digit: Array, ends: Array) -> Array:
            return set_row(ends, digit + 1, get_row(ends, digit) + get_row(ends, digit + 1))

        def move_entry(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            destination, ends = state
            index = size - 1 - step
            digit = get_digit(index)
            ends = set_row(ends, digit, get_row(ends, digit) - 1)
            return set_row(destination, get_row(ends, digit), get_row(source, index)), ends

        counts = loop_over_range(size, count_digit, jnp.zeros(2**_DIGIT_BITS, jnp.int32))
        ends = loop_over_range(2**_DIGIT_BITS - 1, add_count, counts)
        return loop_over_range(size, move_entry, (destination, ends))[0]

    def sort_by_two_digits(index: Array, buffers: tuple[Array, Array]) -> tuple[Array, Array]:
        scratch = sort_by_digit(*buffers, 2 * index)
        return sort_by_digit(scratch, buffers[0], 2 * index + 1), scratch

    return loop_over_range(
        entries.dtype.itemsize * 4 // _DIGIT_BITS, sort_by_two_digits, (entries, scratch)
    )
