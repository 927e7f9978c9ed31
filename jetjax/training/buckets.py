"""The assignment of jets to batches, and the padded length of each index of a batch.

A batch has one jet from each of `batch_size` strata of jets of similar size, in decreasing order
of size. Every batch therefore samples the sizes in proportion, and fits the same padded lengths.
"""

from itertools import combinations
from math import gcd

import numpy as np

from jetjax.data.blocks import get_bucket_size
from jetjax.data.sample import Sample

WINDOW_SIZE = 65_536  # jets that are in memory together, if a sample is streamed

_MAX_READER_COUNT = 8  # processes that can each read their own chunks of a window
_MAX_BUCKET_COUNT = 4
_BUCKET_PENALTY = 1.05  # a further bucket must save 5% of the work to amortize its compilation
_PAIRS_PER_CONSTITUENT = 64  # pairs that cost as much as one constituent
_COUNT_RESOLUTION = 32  # a bucket's jet count is a multiple of batch_size / 32
_LENGTHS = np.unique([max(16, n << shift) for shift in range(2, 11) for n in (4, 5, 6, 7)])
_LENGTHS = _LENGTHS[_LENGTHS % 8 == 0]  # 16, 24, ..., 64, 80, 96, 112, 128, 160, ...


def build_strata(sample: Sample, batch_size: int, is_streamed: bool) -> list[np.ndarray]:
    """Divide the rows of `sample` into windows, and each window into strata.

    The result depends on no seed, so all epochs have the same padded lengths.

    Returns:
        For each window, rows of shape (batch_size, step_count), with -1 for padding. If
        `is_streamed`, strata whose indices differ modulo 8 are stored in different chunks.
    """
    rows, window_count, reader_count = np.arange(len(sample)), 1, 1
    if is_streamed:
        rows = _interleave_chunks(sample)
        window_count = round(len(sample) / max(WINDOW_SIZE, batch_size)) or 1
        reader_count = gcd(batch_size, _MAX_READER_COUNT)
    step_count = -(-len(sample) // batch_size)
    starts = batch_size * (np.arange(1, window_count) * step_count // window_count)
    windows = []
    for window_rows in np.split(rows, starts):
        strata = np.full((batch_size, -(-len(window_rows) // batch_size)), -1, np.int32)
        for reader, part in enumerate(np.array_split(window_rows, reader_count)):
            order = np.argsort(-sample.sizes[part], kind="stable")
            strata[reader::reader_count].flat[: len(part)] = part[order]
        windows.append(strata)
    return windows


def _interleave_chunks(sample: Sample) -> np.ndarray:
    """Order the rows by chunk, so that any run of chunks has the sample's classes and sizes."""
    _, chunk, jet_counts = np.unique(sample.chunks, return_inverse=True, return_counts=True)
    size, label = (np.bincount(chunk, x) / jet_counts for x in (sample.sizes, sample.class_numbers))
    rank = np.argsort(np.lexsort([size, label]))
    # Multiples of the golden ratio modulo 1 are a low-discrepancy sequence.
    return np.argsort((rank * (5**0.5 - 1) / 2 % 1)[chunk], kind="stable")


def choose_lengths(sizes: np.ndarray, windows: list[np.ndarray]) -> np.ndarray:
    """Return the non-increasing padded length of each index of a batch that minimizes the work.

    The lengths hold every jet but outliers, which exceed 128 and twice the 99th percentile.
    """
    limit = max(128, 2 * np.quantile(sizes, 0.99, method="lower"))
    sizes = np.pad(np.minimum(sizes, sizes[sizes <= limit].max()), (0, 1))  # row -1 is padding
    required = _compute_suffix_maximum(np.max([sizes[x].max(axis=1) for x in windows], axis=0))
    if required[0] <= 32:
        return np.full(len(required), 32)
    # Coarse counts and lengths let similar samples share their executables.
    group_size = -(-len(required) // _COUNT_RESOLUTION)
    required = _LENGTHS[np.searchsorted(_LENGTHS, required[::group_size])].repeat(group_size)
    required = required[: len(windows[0])]
    *shorter, longest = np.unique(required)
    candidates = [
        np.array([*lengths, longest])
        for count in range(_MAX_BUCKET_COUNT)
        for lengths in combinations(shorter, count)
    ]

    def estimate_cost(candidate: np.ndarray) -> float:
        lengths = candidate[np.searchsorted(candidate, required)]
        work = (lengths + lengths**2 / _PAIRS_PER_CONSTITUENT).sum()
        return work * _BUCKET_PENALTY ** len(candidate)

    best = min(candidates, key=estimate_cost)
    return best[np.searchsorted(best, required)]


def extend_lengths(lengths: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Add a bucket to `lengths` for any outliers among the `sizes` of one batch."""
    outliers = np.flatnonzero(sizes > lengths)
    if not len(outliers):
        return lengths
    outlier_count = 1 << int(outliers[-1]).bit_length()  # a power of 2, to limit compilations
    return np.where(np.arange(len(lengths)) < outlier_count, get_bucket_size(sizes.max()), lengths)


def _compute_suffix_maximum(values: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(values[::-1])[::-1]
