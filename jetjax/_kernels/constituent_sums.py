"""Reductions over constituents, whose terms are written for one constituent of every jet.

Jets lie along the last axis. The reference computes all terms at once. The CPU implementation is
a single kernel that stops at the last real constituent, so padding costs it nothing. It has no
derivative of its own, and uses the reference's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jetjax._kernels.batch_axes import flatten_batch_axes, map_batch_axes, restore_batch_axes
from jetjax._kernels.blocks import compute_extents, map_blocks
from jetjax._kernels.cpu_fusion import compile_as_single_kernel, compute_once, is_in_single_kernel
from jetjax._kernels.dispatch import select_implementation
from jetjax._kernels.points import Points
from jetjax._kernels.rows import get_row, set_row


class ConstituentBlock(NamedTuple):
    """The constituents of a block of jets.

    Attributes:
        points: of shape (length, jets), and zero for padding.
        row_count: the number of rows up to the last real constituent of any jet.
    """

    points: Points
    row_count: Array

    @classmethod
    def from_p4(cls, p4: Array, mask: Array) -> Self:
        """Build the block from `p4` of shape (jets, length, 4)."""

        def compute_points(p4: Array, is_real: Array) -> Points:
            return Points.from_p4(jnp.where(is_real[..., None], p4, 0))

        def fill_row(index: Array, points: Points) -> Points:
            row = compute_points(get_row(p4, index, 1), get_row(mask, index, 1))
            return set_row(points, index, row)

        row_count = compute_extents(mask).max(initial=0)
        if not is_in_single_kernel():
            return cls(compute_points(p4.swapaxes(0, 1), mask.T), row_count)
        empty = Points(*[jnp.zeros(mask.shape[::-1], p4.dtype)] * 3)
        return cls(lax.fori_loop(jnp.int32(0), row_count, fill_row, empty), row_count)

    def sum_terms(self, compute_term: Callable[..., Any], *arrays: Array) -> Any:
        """Sum `compute_term(point, *values)`, which must be 0 for padding, over the constituents.

        Args:
            arrays: of shape (jets, length, ...). Their `values` have the shape (..., jets).
        """

        def get_values(index: Array) -> list[Array]:
            return [_move_jets_last(get_row(x, index, 1)) for x in arrays]

        def compute_row(index: Array) -> Any:
            point = Points(*(get_row(x, index) for x in self.points))
            return compute_term(point, *compute_once(get_values, index))

        def add_row(index: Array, total: Any) -> Any:
            return jax.tree.map(jnp.add, total, compute_row(index))

        if not is_in_single_kernel():
            terms = jax.vmap(compute_term)(self.points, *map(_move_jets_last, arrays))
            return jax.tree.map(lambda x: x.sum(axis=0, dtype=x.dtype), terms)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute_row, self.row_count))
        return lax.fori_loop(jnp.int32(0), self.row_count, add_row, zeros)


def reduce_constituents(
    function: Callable[..., Any], mask: Array, *arrays: Any, shared: tuple = ()
) -> Any:
    """Return `function(*shared, mask, *arrays)` for any batch shape, with the batch axes first.

    `function` takes one leading jet axis. Its results have that axis last, and come directly from
    `ConstituentBlock.sum_terms` or another loop.
    """
    batch_shape = mask.shape[:-1]

    def call_jets_first(implementation: Callable[..., Any], *arguments: Any) -> Any:
        with jax.numpy_rank_promotion("allow"):
            return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), implementation(*arguments))

    def reduce_block(*arguments: Any) -> Any:
        cpu = compile_as_single_kernel(function) if arguments[len(shared)].size else function
        return select_implementation(*arguments, reference=function, cpu=cpu)

    def reduce_blocks(*arguments: Any) -> Any:
        common, per_jet = arguments[: len(shared)], arguments[len(shared) :]
        kernel = partial(call_jets_first, reduce_block, *common)
        return map_blocks(kernel, compute_extents(per_jet[0]), *per_jet)

    def call_reference(shared: tuple, per_jet: tuple) -> Any:
        results = call_jets_first(function, *shared, *flatten_batch_axes(per_jet, batch_shape))
        return restore_batch_axes(results, batch_shape)

    @jax.custom_jvp
    def compute_sums(shared: tuple, per_jet: tuple) -> Any:
        return map_batch_axes(reduce_blocks, batch_shape, *per_jet, shared=shared)

    compute_sums.defjvp(partial(_compute_sparse_jvp, call_reference), symbolic_zeros=True)
    return compute_sums(shared, (mask, *arrays))


def _move_jets_last(array: Array) -> Array:
    return jnp.moveaxis(array, 0, -1)


def _compute_sparse_jvp(
    function: Callable[..., Any], primals: tuple, tangents: tuple
) -> tuple[Any, Any]:
    """Return `jax.jvp` with respect to only those leaves whose tangent is not a symbolic zero."""
    leaves, structure = jax.tree.flatten(primals)
    nonzero_tangents = {
        index: tangent
        for index, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, SymbolicZero)
    }

    def call_with_leaves(replacements: dict[int, Array]) -> Any:
        arguments = [replacements.get(index, leaf) for index, leaf in enumerate(leaves)]
        return function(*jax.tree.unflatten(structure, arguments))

    perturbed = {index: leaves[index] for index in nonzero_tangents}
    return jax.jvp(call_with_leaves, (perturbed,), (nonzero_tangents,))
