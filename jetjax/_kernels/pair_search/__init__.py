"""Finds the k pairs that each filter scores highest, without storing the scores of all pairs."""

from functools import partial

from jaxtyping import Array, Bool, Float, Int

from jetjax._kernels.batch_axes import map_batch_axes
from jetjax._kernels.dispatch import select_implementation
from jetjax._kernels.pair_search import cpu, reference
from jetjax._kernels.pair_search.filters import Filters


def find_best_pairs(
    filters: Filters,
    particles: Float[Array, "jets length inputs"],
    mask: Bool[Array, "jets length"],
    k: int,
) -> Int[Array, "jets k filters 2"]:
    """Return the indices i < j of each filter's k best pairs, best first; -1 for missing pairs."""
    search = partial(
        select_implementation,
        reference=partial(reference.search_pairs, k),
        cpu=partial(cpu.search_pairs, k),
    )
    return map_batch_axes(search, mask.shape[:1], particles, mask, shared=(filters,))
