"""Reshaping pytrees between any batch shape and the single batch axis that kernels take."""

from collections.abc import Callable
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap


def flatten_batch_axes[Tree](tree: Tree, batch_shape: tuple[int, ...]) -> Tree:
    """Merge the leading `batch_shape` axes of every leaf into one."""
    return jax.tree.map(lambda x: x.reshape(prod(batch_shape), *x.shape[len(batch_shape) :]), tree)


def restore_batch_axes[Tree](tree: Tree, batch_shape: tuple[int, ...]) -> Tree:
    """Split the leading axis of every leaf into `batch_shape`."""
    return jax.tree.map(lambda x: x.reshape(batch_shape + x.shape[1:]), tree)


def map_batch_axes(
    kernel: Callable[..., Any], batch_shape: tuple[int, ...], *arrays: Any, shared: tuple = ()
) -> Any:
    """Call `kernel(*shared, *arrays)`, which takes one leading jet axis, for any batch shape.

    Under `vmap` the mapped axis is merged into the jet axis, so the kernel runs as fast as in a
    batched call. No gradient passes through: such kernels make the discrete choices.

    Args:
        shared: arguments without batch axes, which are the same for every jet.
    """

    @custom_vmap
    def call_kernel(shared: tuple, arrays: tuple) -> Any:
        return kernel(*shared, *arrays)

    @call_kernel.def_vmap
    def _(size: int, is_mapped: Any, shared: tuple, arrays: tuple) -> Any:
        mapped_shared, mapped_arrays = jax.tree.map(
            lambda x, has_axis: x if has_axis else jnp.broadcast_to(x, (size, *x.shape)),
            [shared, arrays],
            is_mapped,
        )
        if any(jax.tree.leaves(is_mapped[0])):
            outputs = jax.lax.map(lambda x: call_kernel(*x), (mapped_shared, mapped_arrays))
        else:
            mapped_shape = jax.tree.leaves(mapped_arrays)[0].shape[:2]
            outputs = call_flattened(mapped_shape, shared, mapped_arrays)
        return outputs, jax.tree.map(lambda _: True, outputs)

    def call_flattened(shape: tuple[int, ...], shared: tuple, arrays: tuple) -> Any:
        return restore_batch_axes(call_kernel(shared, flatten_batch_axes(arrays, shape)), shape)

    return call_flattened(batch_shape, *jax.lax.stop_gradient((shared, arrays)))
