"""Maps a function over blocks of jets that have no length buckets, and crops them on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jetjax._kernels.blocks import map_sorted_blocks, map_within_memory
from jetjax._kernels.dispatch import select_implementation
from jetjax.data.blocks import get_bucket_size

# Each length costs a compilation of the function, so there are few.
_LENGTHS = sorted(
    {get_bucket_size(size, buckets_per_octave=1.5, min_length=48) for size in range(129)}
)


def map_cropped_blocks[Inputs](
    function: Callable[[Inputs], Any],
    inputs: Inputs,
    crop: Callable[[Inputs, int], Inputs],
    extents: Array,
    padded_length: int,
    cpu_block_size: int,
    min_length: int = 0,
) -> Any:
    """Return `function(inputs)`, computed in blocks of jets. Its gradient recomputes each block.

    On the CPU the jets are sorted by their `extents`, and `crop(block, length)` shortens each
    block to about its longest jet, but not below `min_length`.
    """

    @jax.checkpoint
    def apply_cropped(block: Inputs, extents: Array) -> Any:
        lengths = [x for x in _LENGTHS if min_length <= x < padded_length] + [padded_length]
        branch_index = (extents.max(initial=0) > jnp.array(lengths, jnp.int32)).sum()
        return lax.switch(branch_index, [lambda n=n: function(crop(block, n)) for n in lengths])

    def apply_on_cpu(extents: Array, inputs: Inputs) -> Any:
        return map_sorted_blocks(apply_cropped, cpu_block_size, extents, inputs, extents)

    reference = partial(map_within_memory, jax.checkpoint(function))
    return select_implementation(extents, inputs, reference=reference, cpu=apply_on_cpu)
