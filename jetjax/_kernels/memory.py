"""Estimates how many jets fit in an accelerator's memory, from the jaxpr of the computation."""

from collections.abc import Iterator
from functools import cache
from math import prod
from typing import Any

import jax

from jetjax._compile import jax_compat

_DEFAULT_DEVICE_BYTES = 9 * 10**9  # what JAX allocates of 12 GB; for a host without accelerators
_MAX_BUDGET_BYTES = 2**33  # enough to saturate any device

# Their results are written to memory. Other primitives are usually fused with their neighbors.
_MATERIALIZED = {"dot_general", "conv_general_dilated", "gather", "concatenate", "sort", "scan"}
_COPY_COUNT = 3  # of each result: the value, its activation and its gradient


@cache
def get_memory_budget() -> int:
    """Return the bytes that one block of jets may take. Two blocks may be on a device at once."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return min(stats.get("bytes_limit", _DEFAULT_DEVICE_BYTES) // 2, _MAX_BUDGET_BYTES)


def estimate_max_batch_size(jaxpr: Any, jet_count: int) -> int:
    """Return how many jets fit the budget, gradient included, from a `jaxpr` on `jet_count`."""
    results = list(_iterate_result_sizes(jaxpr))
    materialized_bytes = sum(size for name, size in results if name in _MATERIALIZED)
    largest_bytes = max((size for _, size in results), default=0)
    total_bytes = max(1, _COPY_COUNT * (materialized_bytes + largest_bytes))
    return max(1, get_memory_budget() * jet_count // total_bytes)


def _iterate_result_sizes(jaxpr: Any) -> Iterator[tuple[str, int]]:
    """Yield the primitive's name and the bytes of each result, outside branches for the CPU."""
    for equation in jaxpr.eqns:
        for array in (x.aval for x in equation.outvars if hasattr(x.aval, "dtype")):
            yield equation.primitive.name, prod(array.shape) * array.dtype.itemsize
        platforms = jax_compat.get_branch_platforms(equation)
        for index, subjaxpr in enumerate(jax_compat.iterate_subjaxprs(equation)):
            if not platforms or platforms[index] != ("cpu",):
                yield from _iterate_result_sizes(subjaxpr)
