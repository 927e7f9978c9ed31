"""Sums over the subtrees of a forest, whose nodes come after their parents."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jetjax._kernels.batch_axes import map_batch_axes
from jetjax._kernels.blocks import MAX_PADDED_LENGTH, compute_extents
from jetjax._kernels.cpu_fusion import compile_as_single_kernel
from jetjax._kernels.dispatch import select_implementation
from jetjax._kernels.rows import get_row, set_row


@jax.custom_jvp
def sum_subtrees(
    values: Float[Array, "*batch nodes k"], parent: Int[Array, "*batch nodes"]
) -> Float[Array, "*batch nodes k"]:
    """Add the `values` of all its descendants to each node's. The `parent` of a root is -1."""
    if values.size == 0:
        return values
    kernel = partial(select_implementation, reference=_sum_by_doubling, cpu=_sum_sequentially)
    return map_batch_axes(kernel, parent.shape[:-1], values, parent)


@sum_subtrees.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return sum_subtrees(*primals), _sum_by_doubling(tangents[0], primals[1])


@partial(jnp.vectorize, signature="(nodes,k),(nodes)->(nodes,k)")
def _sum_by_doubling(values: Array, parent: Array) -> Array:
    """Pointer jumping: each step doubles the number of generations that a sum includes."""
    node_count = parent.shape[0]

    def add_descendants(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        sums, ancestor = state
        sums += jax.ops.segment_sum(sums, ancestor, node_count)
        return (sums, jnp.where(ancestor >= 0, ancestor[ancestor], -1)), None

    max_depth = node_count if isinstance(node_count, int) else MAX_PADDED_LENGTH  # if symbolic
    return lax.scan(add_descendants, (values, parent), length=(max_depth - 1).bit_length())[0][0]


def _sum_sequentially(values: Array, parent: Array) -> Array:
    """Add each node to its parent, from the last node that has one to the first."""
    jet_count, node_count = parent.shape

    def run_loops(sums: Array, parent: Array, extents: Array) -> Array:
        def sum_jet(jet: Array, sums: Array) -> Array:
            start, extent = jet * node_count, get_row(extents, jet)

            def add_node(step: Array, sums: Array) -> Array:
                row = start + extent - 1 - step
                has_parent = get_row(parent, row) >= 0
                parent_row = start + jnp.maximum(get_row(parent, row), 0)
                addend = jnp.where(has_parent, get_row(sums, row), 0)
                return set_row(sums, parent_row, get_row(sums, parent_row) + addend)

            return lax.fori_loop(jnp.int32(0), extent, add_node, sums)

        return lax.fori_loop(jnp.int32(0), jnp.int32(jet_count), sum_jet, sums)

    arguments = lax.collapse(values, 0, 2), parent.ravel(), compute_extents(parent >= 0)
    return compile_as_single_kernel(run_loops)(*arguments).reshape(values.shape)
