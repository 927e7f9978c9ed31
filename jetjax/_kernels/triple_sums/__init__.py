"""Sums over each jet's pairs and triples of particles, weighted by their pT and their angles.

A particle has zero angle to itself, so terms that repeat a particle vanish.
"""

from functools import partial

from jaxtyping import Array, Bool, Float

from jetjax._kernels.blocks import (
    CPU_BLOCK_SIZE,
    compute_extents,
    map_sorted_blocks,
    map_within_memory,
)
from jetjax._kernels.dispatch import select_implementation
from jetjax._kernels.points import Points
from jetjax._kernels.triple_sums import cpu, reference


def sum_pairs_and_triples(
    points: Points, mask: Bool[Array, "jets length"], beta: Array, angle_counts: tuple[int, ...]
) -> list[Float[Array, "jets"]]:
    """Return the sum over pairs of pT pT dR^beta, and a sum over triples per angle count.

    A triple's term is the product of its three pT and of its `angle_count` smallest dR^beta.
    """

    def run_reference(points: Points, extents: Array) -> list[Array]:
        return map_within_memory(partial(reference.sum_block, beta, angle_counts), extents, points)

    def run_on_cpu(points: Points, extents: Array) -> list[Array]:
        kernel = partial(cpu.sum_block, beta, angle_counts)
        return map_sorted_blocks(kernel, CPU_BLOCK_SIZE, extents, points, extents)

    extents = compute_extents(mask)
    return select_implementation(points, extents, reference=run_reference, cpu=run_on_cpu)
