"""Control over how XLA's CPU back end fuses operations. For CPU implementations only."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jetjax._compile import jax_compat, target_platform

_SINGLE_KERNEL_TARGET = "cpu_single_kernel"


def compile_as_single_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, to be compiled with all its loops to one machine-code function.

    XLA otherwise compiles each operation separately and interprets the loops around them. It uses
    this mechanism itself for tiny loops. `function` may contain no scatter, sort, callback or empty
    argument, and its results must come directly from a loop: XLA would split any other final
    operation among threads, which a single kernel cannot have.
    """

    def kernel(always_true: jax.Array, arguments: tuple) -> Any:
        # XLA aborts the process if the kernel does not read one of its arguments.
        first_elements = [x[(0,) * x.ndim].astype(bool) for x in jax.tree.leaves(arguments)]
        predicate = reduce(jnp.logical_or, first_elements, always_true)
        return _call_in_branch(predicate, lambda x: function(*x), arguments)

    def call_kernel(*arguments: Any) -> Any:
        with target_platform(_SINGLE_KERNEL_TARGET):
            results = jax.jit(kernel)(*lax.optimization_barrier((True, arguments)))
        return jax_compat.mark_as_single_kernel(results)

    return call_kernel if jax_compat.can_compile_single_kernel() else function


def is_in_single_kernel() -> bool:
    """Return whether `compile_as_single_kernel` is tracing, so that loops have no overhead."""
    return target_platform.value == _SINGLE_KERNEL_TARGET


def compute_once(function: Callable[[Any], Any], operand: Any) -> Any:
    """Return `function(operand)`, which a single kernel would otherwise recompute for each use."""
    return prevent_fusion(function, operand) if is_in_single_kernel() else function(operand)


def prevent_fusion(function: Callable[[Any], Any], operand: Any) -> Any:
    """Return `function(operand)`, compiled as a separate loop in the forward and backward pass.

    XLA may fuse an operation with its neighbors into a loop that repeats work or cannot be
    vectorized. On the CPU it fuses across an optimization barrier, but not across a branch.
    """
    return _call_in_branch(lax.optimization_barrier(True), function, operand)


def _call_in_branch(always_true: jax.Array, function: Callable[[Any], Any], operand: Any) -> Any:
    jitted = jax.jit(function, inline=True)  # so that it is traced once

    def return_zeros(operand: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, jitted.eval_shape(operand))

    return lax.cond(always_true, jitted, return_zeros, operand)
