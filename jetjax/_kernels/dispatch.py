"""Selects between an operation's reference implementation and its CPU implementation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.export import is_symbolic_dim

from jetjax._compile import target_platform
from jetjax._kernels.cpu_fusion import is_in_single_kernel


def select_implementation(
    *arguments: Any, reference: Callable[..., Any], cpu: Callable[..., Any]
) -> Any:
    """Call `cpu` in a program that is lowered for the CPU, and `reference` in any other.

    The choice follows the device of the data, or the platform of an export. Symbolic shapes get
    the reference, since the CPU implementations need concrete ones.
    """
    if has_symbolic_shape(arguments):
        return reference(*arguments)
    if platform := target_platform.value:
        is_cpu = platform == "cpu" or is_in_single_kernel()
        return cpu(*arguments) if is_cpu else reference(*arguments)
    return lax.platform_dependent(*arguments, cpu=cpu, default=reference)


def has_symbolic_shape(arrays: Any) -> bool:
    """Return whether an exporter has left a dimension of any leaf of `arrays` symbolic."""
    return any(is_symbolic_dim(size) for x in jax.tree.leaves(arrays) for size in jnp.shape(x))
