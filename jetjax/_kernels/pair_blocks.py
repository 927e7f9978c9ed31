"""The size of the blocks of jets whose pairs of constituents are materialised at once."""

import jax

_CPU_BLOCK_PAIRS = 2**22
_ACCELERATOR_BLOCK_PAIRS = 2**26  # each block costs a set of kernel launches


def get_pair_block_size(particle_count: int) -> int:
    """Return the number of jets per block, at least 1, for `particle_count` particles per jet."""
    max_pairs = _CPU_BLOCK_PAIRS if jax.default_backend() == "cpu" else _ACCELERATOR_BLOCK_PAIRS
    return max(1, 2 * max_pairs // max(1, particle_count**2))
