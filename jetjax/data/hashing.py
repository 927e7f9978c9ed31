"""Hashes that determine event ids and splits. They must not change between machines or releases."""

import hashlib
import zlib

import jax
import numpy as np

from jetjax.data.fields import OPTIONAL_FIELDS
from jetjax.data.ragged import RaggedJets

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # 2^64 divided by the golden ratio
_BLOCK_SIZE = 1024  # jets per iteration, so that the temporaries fit in the CPU cache


def splitmix64(words: np.ndarray) -> np.ndarray:
    """Apply the output function of SplitMix64, a bijection on 64-bit integers."""
    state = words.astype(np.uint64) + _GOLDEN_RATIO
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def compute_digest(*parts: bytes) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of the concatenated parts."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()[:16]


def hash_jets(jets: RaggedJets) -> tuple[np.ndarray, np.ndarray]:
    """Hash each jet's momenta, and all its fields and collections. Both ignore the order."""
    momentum_hashes, field_hashes = np.zeros((2, len(jets)), np.int64)
    for start in range(0, len(jets), _BLOCK_SIZE):
        rows = slice(start, start + _BLOCK_SIZE)
        block = jets[rows]
        flat = block.pack_constituents()
        words = np.ascontiguousarray(flat.p4, np.float32).view(np.uint64)
        hashes = splitmix64(words[:, 0] ^ splitmix64(words[:, 1])) * flat.mask
        momentum_hashes[rows] = block.sum(hashes, np.uint64) >> np.uint64(1)
        for field in jax.tree.leaves([*(getattr(flat, x) for x in OPTIONAL_FIELDS), flat.extras]):
            for column in np.atleast_2d(field.astype(np.float32).view(np.uint32).T):
                hashes = (hashes + column) * _GOLDEN_RATIO
        field_hashes[rows] = block.sum(splitmix64(hashes) * flat.mask, np.uint64) >> np.uint64(1)
    for name in sorted(jets.collections):
        _, entry_hashes = hash_jets(jets.collections[name])
        state = splitmix64(field_hashes ^ zlib.crc32(name.encode())) ^ entry_hashes.view(np.uint64)
        field_hashes = (splitmix64(state) >> np.uint64(1)).view(np.int64)
    return momentum_hashes, field_hashes
