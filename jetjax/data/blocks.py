"""Padding a sample one block at a time, on the host or on a device."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from math import ceil, log2
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jetjax._compile import cached_jit
from jetjax._runtime import hosts
from jetjax.data.columns import PerJet, select_jax_columns
from jetjax.data.fields import OPTIONAL_FIELDS
from jetjax.data.jet_collections import Collections
from jetjax.data.jets import Jets
from jetjax.data.lazy import LazyJets
from jetjax.data.ragged import RaggedJets
from jetjax.data.sample import Sample

BlockIndices = tuple[np.ndarray, int]  # the indices of a block's jets, and its padded length
BlockLoader = Callable[[], Jets]  # returns a padded block on the default device


def get_bucket_size(size: int, buckets_per_octave: float = 1, min_length: int = 64) -> int:
    """Return the smallest bucket size that holds `size` constituents.

    Each bucket size costs a compilation, and padding costs run time. The caller chooses the
    trade-off: there are `buckets_per_octave` sizes to each doubling, from `min_length` up.

    >>> [get_bucket_size(size) for size in (3, 65, 200)], get_bucket_size(65, 4)
    ([64, 128, 256], 80)
    """
    first = ceil(buckets_per_octave * log2(max(size - 8, min_length) / 128))
    lengths = (
        16 * round(8 * 2 ** (index / buckets_per_octave)) for index in range(first, first + 3)
    )
    return next(length for length in lengths if length >= size)


def _round_collection_length(size: int) -> int:
    """Round an entry count up to 4, 8, 16, 32, 48, 64, 96, and so on."""
    return 4 if size <= 4 else 8 if size <= 8 else get_bucket_size(size, 2, min_length=16)


def round_collection_slots(sample: Sample) -> Sample:
    """Return `sample` with each collection padded to the least of a few lengths that holds it."""
    sizes = sample.collection_sizes
    slots = {name: _round_collection_length(x.max(initial=0)) for name, x in sizes.items()}
    return set_collection_slots(sample, slots)


def set_collection_slots(sample: Sample, slots: dict[str, int]) -> Sample:
    """Return `sample` with other `collection_slots`. Padding it truncates any longer collection."""
    if not slots:
        return sample
    result = sample[:]
    result._lazy = result._lazy.with_collection_slots(slots)
    return result


def group_by_collection_size(sample: Sample) -> list[np.ndarray]:
    """Return the rows of the typical jets, and those of any with an unusually long collection."""
    is_long = np.zeros(len(sample), bool)
    for sizes in sample.collection_sizes.values():
        typical_size = np.quantile(sizes, 0.99, method="lower") if len(sizes) else 0
        is_long |= sizes > _round_collection_length(2 * int(typical_size))
    return [np.flatnonzero(x) for x in (~is_long, is_long) if x.any()] or [np.zeros(0, int)]


class Padder(NamedTuple):
    """Jets in host memory, any subset of which can be padded."""

    ragged: RaggedJets
    per_jet: PerJet

    @classmethod
    def from_sample(cls, sample: Sample, per_jet: PerJet, thread_count: int = 1) -> Padder:
        return cls(sample._lazy.read(thread_count), per_jet)

    def __call__(self, indices: np.ndarray, padded_length: int) -> Jets:
        """Pad the jets at `indices`, which may have any shape."""
        per_jet = PerJet({name: values[indices] for name, values in self.per_jet.items()})
        return replace(self.ragged[indices].padded(padded_length), per_jet=per_jet)


class BlockReader:
    """Reads a sample in windows, which are sets of jets that are stored close together.

    Args:
        fields, columns: the optional fields and per-jet columns that `transfer_window` reads.
    """

    def __init__(
        self, sample: Sample, fields: Collection[str], columns: Collection[str], thread_count: int
    ) -> None:
        self._lazy = sample._lazy.only(fields)
        self._per_jet = select_jax_columns(sample.per_jet)
        self._empty = sample._lazy[:0].read()
        self._columns = columns
        self._thread_count = thread_count

    def split_windows(self, window_size: int) -> list[np.ndarray]:
        """Return the sample's rows in storage order, `window_size` at a time."""
        order = self._lazy.argsort_by_storage()
        return [order[start : start + window_size] for start in range(0, len(order), window_size)]

    def read_window(self, rows: np.ndarray, blocks: Sequence[BlockIndices]) -> list[BlockLoader]:
        """Read `rows` into host memory. Each loader pads its block on the host and transfers it."""
        per_jet = PerJet({name: values[rows] for name, values in self._per_jet.items()})
        padder = Padder(self._lazy[rows].read(self._thread_count), per_jet)
        return [lambda block=block: jax.device_put(padder(*block)) for block in blocks]  # type: ignore[misc]

    def transfer_window(
        self, rows: np.ndarray, blocks: Sequence[BlockIndices]
    ) -> list[BlockLoader]:
        """Send `rows` unpadded to the default device. Each loader pads its block there.

        Unused fields, collections and columns are sent as empty arrays and filled with zeros, so
        that a block has the same pytree structure as one that is padded on the host.
        """
        ragged = self._lazy[rows].read(self._thread_count, round_capacity=True)
        collections = self._empty.collections
        transferred = [_transfer_constituents(ragged, self._empty, len(rows))] + [
            _transfer_constituents(ragged.collections.get(name), empty, len(rows))
            for name, empty in collections.items()
        ]
        constituents = [flat for flat, _ in transferred]
        spans = np.stack([spans for _, spans in transferred])
        collection_slots = tuple((name, x.slots) for name, x in collections.items())

        loaders: list[BlockLoader] = []
        for indices, padded_length in blocks:
            per_jet = PerJet(
                (name, values[rows[indices]] if name in self._columns else values[:0])
                for name, values in self._per_jet.items()
            )
            arguments = jax.device_put((spans.take(indices, axis=2), per_jet))
            loaders.append(
                partial(_pad_on_device, constituents, *arguments, padded_length, collection_slots)
            )
        return loaders


def _transfer_constituents(
    jets: RaggedJets | None, empty: RaggedJets, jet_count: int
) -> tuple[Jets, np.ndarray]:
    """Send the constituents of `jets` to the default device, with any other field of `empty`.

    Returns:
        The constituents, and the start and size of each jet, shape (2, jet_count).
    """
    template = empty.pack_constituents()
    if jets is None:
        return jax.device_put(template), np.zeros((2, jet_count), np.int32)
    jets = jets.resize_to_capacity()
    flat = jets.constituents
    unused = {x: getattr(template, x) for x in OPTIONAL_FIELDS if x not in flat.fields}
    constituents = jax.device_put(replace(flat, **unused, extras=template.extras | flat.extras))
    return constituents, np.stack([jets.starts, jets.sizes], dtype=np.int32, casting="same_kind")


@cached_jit("padded_length", "collection_slots")
def _pad_on_device(
    constituents: Sequence[Jets],
    spans: jax.Array,
    per_jet: PerJet,
    padded_length: int,
    collection_slots: tuple[tuple[str, int], ...],
) -> Jets:
    """Pad a block. `constituents` and `spans` list the jets first, then each collection."""
    collections = Collections(
        (name, _gather_jets(constituents[index], spans[index], slots))
        for index, (name, slots) in enumerate(collection_slots, 1)
    )
    jets = _gather_jets(constituents[0], spans[0], padded_length)
    per_jet = jax.tree.map(lambda x: x if len(x) else jnp.zeros(len(jets), x.dtype), per_jet)
    return replace(jets, per_jet=per_jet, collections=collections)


def _gather_jets(constituents: Jets, spans: jax.Array, padded_length: int) -> Jets:
    """Gather jets, given their starts and sizes in `spans`. Empty arrays become zeros."""
    starts, sizes = spans[:, :, None]
    offsets = jnp.arange(padded_length, dtype=spans.dtype)[None]
    indices = jnp.where(offsets < sizes, starts + offsets, len(constituents.mask))

    def gather_field(values: jax.Array) -> jax.Array:
        if not len(values):
            return jnp.zeros(indices.shape + values.shape[1:], values.dtype)
        return values.at[indices].get(mode="fill", fill_value=values.dtype.type(0).item())

    return jax.tree.map(gather_field, constituents)


def compute_hashes_sharded(sample: Sample) -> None:
    """Hash a shard of the jets in each process of a job, and cache all hashes in every process."""
    lazy = sample._lazy
    if jax.process_count() > 1:
        hashes = hosts.map_sharded(lambda rows: lazy[rows].hashes.T, np.arange(len(lazy)))
        vars(lazy)["hashes"] = np.ascontiguousarray(hashes.T)


def view_as_sample(jets: Jets) -> Sample:
    """View jets of any batch shape as a sample, with each constituent left at its index."""
    ragged = RaggedJets.from_padded(jets).validate(preserve_indices=True)
    per_jet = {name: np.ravel(values) for name, values in jets.per_jet.items()}
    sample = Sample(LazyJets.from_parts([ragged]), event_ids=np.zeros(len(ragged), np.int64))
    sample.per_jet = PerJet(per_jet)
    return sample


def make_abstract_block_factory(sample: Sample) -> Callable[[int, int], Jets]:
    """Return a function from a jet count and a padded length to an abstract block of `sample`."""
    empty = sample._lazy[:0].read()
    per_jet = select_jax_columns(sample.per_jet)

    def make_abstract(array: np.ndarray, *axes: int) -> Any:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return jax.ShapeDtypeStruct((*axes, *array.shape[1:]), dtype)

    def make_padded(jets: RaggedJets, jet_count: int, padded_length: int) -> Jets:
        return jax.tree.map(lambda x: make_abstract(x, jet_count, padded_length), jets.constituents)

    return lambda jet_count, padded_length: replace(
        make_padded(empty, jet_count, padded_length),
        per_jet=jax.tree.map(lambda x: make_abstract(x, jet_count), per_jet),
        collections=Collections(
            {name: make_padded(x, jet_count, x.slots) for name, x in empty.collections.items()}
        ),
    )
