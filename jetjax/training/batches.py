"""Batches of one shape, which are read and padded ahead of the devices."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import batched, groupby
from math import ceil
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from joblib import cpu_count

from jetjax._runtime.allocation import allocate_aligned_zeros
from jetjax._runtime.threads import map_in_threads
from jetjax.data.blocks import Padder, round_collection_slots
from jetjax.data.columns import PerJet, select_jax_columns
from jetjax.data.sample import Sample
from jetjax.errors import InputError, check_minimum
from jetjax.taggers.model import PrecomputedFeatures
from jetjax.training import buckets

# Jets per pmap call: enough to amortize dispatch, few enough to poll SIGTERM between calls.
_DISPATCH_FEATURES, _DISPATCH_JETS = 16_384, 2048
_ACCELERATOR_DISPATCH_FACTOR = 4
_MAX_PADDING_THREADS = 8  # each holds two dispatches


class Batch(NamedTuple):
    """One batch: a pytree of NumPy arrays, with one row per jet or padding row.

    Attributes:
        jets: `Jets`, with the `buckets` that a model crops them to. A padding row is an empty jet.
        labels: each jet's class, as an int32; None for a sample without labels.
        weights: each jet's event weight; 0 for a padding row.
        indices: each jet's index in the whole batch, which is the same for any device count.
        rows: each jet's row in the sample; -1 for a padding row.
    """

    jets: Any
    labels: Any
    weights: Any
    indices: Any
    rows: Any

    @property
    def is_real(self) -> Any:
        """False for a padding row."""
        return self.rows >= 0


def iterate_batches(
    sample: Sample,
    batch_size: int = 256,
    seed: int = 0,
    *,
    epoch: int = 0,
    fields: Collection[str] | None = None,
    device_count: int | None = None,
) -> Iterator[Batch]:
    """Iterate over one epoch: every jet once, in shuffled batches that are bucketed by length.

    Each batch samples the constituent counts in proportion, so no class is favoured. All batches
    have one shape, except one with a jet that is more than twice as long as 99% of the jets. A
    store is streamed with its classes mixed, about 65,536 jets at a time.

    Args:
        sample: the jets, with or without labels.
        batch_size: the number of rows, over all devices. If it does not divide `len(sample)`,
            padding rows are spread over the batches.
        seed, epoch: together they determine the batches. The shape depends on neither.
        fields: the per-constituent fields and extras to read beside `p4`; by default all.
        device_count: for `jax.pmap`, the number of devices of all processes. Each array then has
            a leading axis for the devices of this process, which reads only their jets.

    Returns:
        An iterator over `ceil(len(sample) / batch_size)` instances of `Batch`.

    >>> from jetjax import Jets
    >>> sample = Sample(Jets.from_ptetaphim(np.arange(1.0, 7.0)[:, None], 0.0, 0.0))
    >>> [batch.weights.tolist() for batch in iterate_batches(sample, batch_size=4)]
    [[1.0, 1.0, 1.0, 0.0], [1.0, 1.0, 1.0, 0.0]]
    """
    if not isinstance(sample, Sample):
        raise InputError(f"`sample` must be a Sample, not {type(sample).__name__}; use jetjax.load")
    check_minimum("`seed`", seed, 0)
    check_minimum("`epoch`", epoch, 0)
    if fields is not None:
        if missing := set(fields) - {"p4", *sample.fields, *sample.collection_slots}:
            raise InputError(f"`fields` has {min(missing)!r}, but the sample has {sample.fields}")
        sample = sample.only(fields)
    check_minimum("`batch_size`", batch_size, 1)
    # Padding several batches at once amortizes the Python overhead.
    stack_size = max(1, _DISPATCH_JETS // batch_size)
    loader = BatchLoader(
        sample, batch_size, device_count=device_count, steps_per_dispatch=stack_size
    )
    return (
        jax.tree.map(itemgetter(np.s_[:, step] if device_count else step), batches)
        for batches, step_count in loader.iterate(seed, epoch)
        for step in range(step_count)
    )


def get_steps_per_dispatch(batch_size: int, is_precomputed: bool) -> int:
    """Return the number of steps to stack for one call to the devices."""
    max_jet_count = _DISPATCH_FEATURES if is_precomputed else _DISPATCH_JETS
    if jax.default_backend() != "cpu":
        max_jet_count *= _ACCELERATOR_DISPATCH_FACTOR
    return max(1, max_jet_count // batch_size)


class _Window(NamedTuple):
    """The jets that this process has read, and their sorted rows in the sample."""

    padder: Padder
    rows: np.ndarray


class BatchLoader:
    """The batches of any epoch of one sample. Its length is the number of steps in an epoch.

    Args:
        sample, batch_size, device_count: as for `iterate_batches`.
        labels, weights: replace the sample's. `labels` is any pytree with one row per jet.
        features: precomputed features with one row per jet, which replace the jets.
        steps_per_dispatch: stack up to so many batches, along an axis after that of the devices.
    """

    def __init__(
        self,
        sample: Sample,
        batch_size: int,
        *,
        labels: Any = None,
        weights: np.ndarray | None = None,
        features: Any = None,
        device_count: int | None = None,
        steps_per_dispatch: int | None = None,
    ) -> None:
        if not len(sample):
            raise InputError(f"{sample.name}: `sample` has no jets to batch")
        if labels is None and sample.labels is not None:
            labels = sample.labels.astype(np.int32)
        weights = sample.weights if weights is None else weights
        self._sample = round_collection_slots(sample)
        self._labels, self._features = labels, features
        self._weights = weights.astype(jax.dtypes.canonicalize_dtype(weights.dtype))
        self._columns = select_jax_columns(sample.per_jet)
        self._device_count = device_count
        self._indices = _get_local_indices(batch_size, device_count)
        is_streamed = features is None and len(sample) > buckets.WINDOW_SIZE
        self._strata = buckets.build_strata(sample, batch_size, is_streamed)
        if steps_per_dispatch:  # equal dispatches minimize the steps that are only padding
            step_count = max(strata.shape[1] for strata in self._strata)
            steps_per_dispatch = ceil(step_count / ceil(step_count / steps_per_dispatch))
        self._steps_per_dispatch = steps_per_dispatch
        self._lengths = buckets.choose_lengths(sample.sizes, self._strata)
        self._sizes = np.pad(sample.sizes, (0, 1))  # row -1 is padding
        self._only_window = self._read_window(self._strata[0]) if len(self._strata) == 1 else None

    def __len__(self) -> int:
        return sum(strata.shape[1] for strata in self._strata)

    def iterate(
        self, seed: int, epoch: int = 0, start_step: int = 0
    ) -> Iterator[tuple[Batch, int]]:
        """Yield each dispatch from `start_step` on, and its number of steps that have jets."""
        generator = np.random.default_rng([seed, epoch])

        def shuffle_windows() -> Iterator[np.ndarray]:
            skip_count = start_step
            for index in generator.permutation(len(self._strata)):
                strata = generator.permuted(self._strata[index], axis=1)
                if skip_count < strata.shape[1]:
                    yield strata[:, max(skip_count, 0) :]
                skip_count -= strata.shape[1]

        windows = map_in_threads(
            lambda strata: (strata, self._only_window or self._read_window(strata)),
            shuffle_windows(),
            thread_count=1,
        )
        jobs = ((window, *job) for strata, window in windows for job in self._group_steps(strata))
        thread_count = min(cpu_count(), _MAX_PADDING_THREADS)
        return map_in_threads(lambda job: self._build_dispatch(*job), jobs, thread_count)

    def _select_local_rows(self, strata: np.ndarray) -> np.ndarray:
        """Return this process's rows of `strata`, of shape (device, step, row)."""
        padded = np.pad(strata, [(0, self._device_count or 1), (0, 0)], constant_values=-1)
        return np.ascontiguousarray(padded[self._indices].swapaxes(1, 2))

    def _read_window(self, strata: np.ndarray) -> _Window | None:
        if self._features is not None:
            return None
        rows = np.unique(self._select_local_rows(strata))
        rows = rows[rows >= 0] if rows[-1] >= 0 else np.zeros(1, int)
        return _Window(Padder.from_sample(self._sample[rows], PerJet(), cpu_count()), rows)

    def _group_steps(self, strata: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Yield the rows, padded lengths and step count of each dispatch of a window."""
        has_outlier = (self._sizes[strata] > self._lengths[:, None]).any(axis=0)
        has_outlier &= self._features is None
        for is_outlier, steps in groupby(range(strata.shape[1]), has_outlier.__getitem__):
            stack_size = 1 if is_outlier else self._steps_per_dispatch or 1
            for group in batched(steps, stack_size, strict=False):
                rows = np.full((len(strata), stack_size), -1, np.int32)
                rows[:, : len(group)] = strata[:, group]
                lengths = buckets.extend_lengths(self._lengths, self._sizes[rows[:, 0]])
                yield rows, lengths, len(group)

    def _build_dispatch(
        self, window: _Window | None, strata: np.ndarray, lengths: np.ndarray, step_count: int
    ) -> tuple[Batch, int]:
        rows = self._select_local_rows(strata)
        indices = np.repeat(self._indices[:, None], rows.shape[1], axis=1)
        axes = tuple(
            slice(None) if x else 0 for x in (self._device_count, self._steps_per_dispatch)
        )
        rows, indices = rows[axes], indices[axes]

        def gather_rows(tree: Any) -> Any:
            return jax.tree.map(partial(_take_rows, rows), tree)

        if window is None:
            inputs: Any = PrecomputedFeatures(gather_rows(self._features))
        else:
            jets = window.padder(np.searchsorted(window.rows, rows), int(lengths[0]))
            for values in jax.tree.leaves(jets):
                values[rows < 0] = 0
            # Device 0 has the longest jets, so its buckets hold those of every device.
            lengths, counts = np.unique(lengths[:: self._device_count], return_counts=True)
            layout = tuple(zip(counts.tolist(), lengths.tolist(), strict=True))
            inputs = replace(jets, per_jet=gather_rows(self._columns), buckets=layout)
        weights = np.where(rows < 0, 0, gather_rows(self._weights))
        return Batch(inputs, gather_rows(self._labels), weights, indices, rows), step_count


def _take_rows(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `values[rows]`, with row 0 for the padding, in memory that JAX need not copy."""
    output = allocate_aligned_zeros(rows.shape + values.shape[1:], values.dtype)
    return values.take(rows, axis=0, out=output, mode="clip")


def _get_local_indices(batch_size: int, device_count: int | None) -> np.ndarray:
    """Return the batch indices of this process, of shape (local_device_count, row_count).

    Indices are assigned round-robin to processes and devices, which all get similar lengths.
    """
    if device_count is None:
        return np.arange(batch_size, dtype=np.int32)[None]
    if device_count < 1 or device_count % jax.process_count():
        raise InputError(
            f"`device_count` must be a positive multiple of the process count "
            f"{jax.process_count()}, not {device_count}"
        )
    indices = np.arange(-(-batch_size // device_count) * device_count, dtype=np.int32)
    return indices.reshape(-1, device_count).T[jax.process_index() :: jax.process_count()]
