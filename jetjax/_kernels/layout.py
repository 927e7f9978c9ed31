"""Copies and gathers, which on the CPU must not be fused with the operations around them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jetjax._kernels.cpu_fusion import prevent_fusion
from jetjax._kernels.dispatch import select_implementation


def transpose_momenta(p4: Float[Array, "*batch 4"]) -> Float[Array, "3 *batch"]:
    """Return px, py and pz as contiguous planes, so that later loops load whole vectors."""
    return _materialize_on_cpu(lambda p4: jnp.moveaxis(p4[..., :3], -1, 0), p4)


def gather_filter_inputs(
    particles: Float[Array, "jets length inputs"], indices: Int[Array, "jets ... filters"]
) -> Float[Array, "jets ... inputs filters"]:
    """Return the inputs of the particle that `indices` selects for each filter."""
    return _materialize_on_cpu(partial(gather_by_filter, indices=indices), particles)


def gather_by_filter(particles: Array, indices: Array) -> Array:
    """The reference implementation of `gather_filter_inputs`."""
    gathered = jax.vmap(lambda jet, index: jet.at[index].get(mode="clip"))(particles, indices)
    return gathered.swapaxes(-1, -2)


def gather_pairs(
    values: Float[Array, "*batch length inputs"],
    indices: Int[Array, "pairs 2"],
    mask: Bool[Array, "*batch pairs"],
    fill_value: int,
) -> Float[Array, "*batch pairs 2*inputs"]:
    """Return the `values` of both particles of each pair, without recomputing them per pair."""

    def gather_values(values: Array) -> Array:
        pairs = values[..., indices, :].reshape(*mask.shape, 2 * values.shape[-1])
        return jnp.where(mask[..., None], pairs, fill_value)

    return _materialize_on_cpu(gather_values, values)


def materialize_stack(*arrays: Array) -> Array:
    """Stack `arrays` in memory. A value recomputed per use may round differently in each."""
    return select_implementation(
        arrays,
        reference=lambda x: jax.lax.optimization_barrier(jnp.stack(x)),
        cpu=partial(prevent_fusion, jnp.stack),
    )


def _materialize_on_cpu(function: Callable[[Any], Array], operand: Any) -> Array:
    return select_implementation(operand, reference=function, cpu=partial(prevent_fusion, function))
