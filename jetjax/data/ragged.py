"""Jets on the host, stored without padding, so that one large jet costs only its own size."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Self

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jetjax import kinematics
from jetjax._runtime.allocation import allocate_aligned_zeros
from jetjax.data import checks
from jetjax.data.columns import COMPUTED_COLUMNS, PerJet
from jetjax.data.fields import OPTIONAL_FIELDS
from jetjax.data.jet_collections import (
    Collections,
    check_collection,
    locate_collection_errors,
    qualify_fields,
    select_collections,
)
from jetjax.data.jets import Jets
from jetjax.errors import InputError


@dataclass(frozen=True, eq=False)
class RaggedJets:
    """Jet `i` is `constituents[starts[i] : starts[i] + sizes[i]]`. Indexing copies no constituent.

    Attributes:
        constituents: the concatenated constituents of all the jets, as NumPy arrays.
        starts: the index of each jet's first constituent.
        sizes: the length of each jet, including any masked entries between its constituents.
        slots: the default padded length.
        collections: the further collections of the same jets. Each is padded to its own `slots`.
    """

    constituents: Jets
    starts: np.ndarray
    sizes: np.ndarray
    slots: int
    collections: Mapping[str, Self] = field(default_factory=dict)

    @classmethod
    def from_sizes(
        cls, constituents: Jets, sizes: np.ndarray, collections: Mapping[str, Self] | None = None
    ) -> Self:
        """Create jets that are contiguous in `constituents`."""
        sizes = sizes.astype(np.int64)
        starts, slots = np.cumsum(sizes) - sizes, int(sizes.max(initial=1))
        return cls(constituents, starts, sizes, slots, collections or {})

    @classmethod
    def from_flat(
        cls,
        constituents: Jets,
        sizes: np.ndarray,
        collections: Mapping[str, tuple[Jets, np.ndarray]],
    ) -> Self:
        """Create contiguous jets, with each collection's concatenated entries and entry counts."""
        for name, (entries, counts) in collections.items():
            check_collection(name, entries, constituents)
            if counts.shape != sizes.shape or counts.sum() != entries.slots:
                raise InputError(
                    f"collection {name!r} has {entries.slots} entries for {len(sizes)} jets, but "
                    f"{len(counts)} entry counts that sum to {counts.sum()}"
                )
        ragged = {name: cls.from_sizes(*pair) for name, pair in collections.items()}
        return cls.from_sizes(constituents, sizes, ragged)

    @classmethod
    def from_padded(cls, jets: Jets) -> Self:
        """Create a view of padded jets with flattened batch axes. No constituent is moved."""
        jet_count = prod(jets.batch_shape)
        for name, entries in jets.collections.items():
            check_collection(name, entries, jets)
        collections = {name: cls.from_padded(x) for name, x in jets.collections.items()}
        flat = replace(
            jets, per_jet=PerJet(), collections=Collections(), buckets=()
        ).map_constituents(
            lambda x: np.asarray(x).reshape(jet_count * jets.slots, *x.shape[jets.mask.ndim :])
        )
        # In chunks, to avoid a temporary array of the input's size.
        masks = np.array_split(flat.mask.reshape(jet_count, jets.slots), jet_count // 4096 + 1)
        lengths = np.arange(1, jets.slots + 1, dtype=np.int32)
        sizes = np.concatenate([(x * lengths).max(axis=1, initial=0) for x in masks], dtype=int)
        return cls(flat, np.arange(jet_count) * jets.slots, sizes, jets.slots, collections)

    @classmethod
    def concatenate(cls, parts: Sequence[Self], round_capacity: bool = False) -> Self:
        """Concatenate `parts`, with the optional fields and collections that all of them have.

        Args:
            round_capacity: allocate enough that `resize_to_capacity` need not copy the result.
        """
        fields = set.intersection(*(set(part.fields) for part in parts))
        parts = [part.only(fields)._make_dense() for part in parts]
        *offsets, length = np.cumsum([0] + [len(x.constituents.mask) for x in parts]).tolist()
        capacity = _round_capacity(length) if round_capacity else length

        def concatenate_arrays(*arrays: np.ndarray) -> np.ndarray:
            output = np.zeros((capacity, *arrays[0].shape[1:]), np.result_type(*arrays))
            np.concatenate(arrays, out=output[:length])
            return output

        constituents = jax.tree.map(concatenate_arrays, *(part.constituents for part in parts))
        starts = np.concatenate([x.starts + n for x, n in zip(parts, offsets, strict=True)])
        sizes = np.concatenate([part.sizes for part in parts])
        collections = {
            name: cls.concatenate([part.collections[name] for part in parts], round_capacity)
            for name in parts[0].collections
        }
        return cls(constituents, starts, sizes, int(sizes.max(initial=1)), collections)

    def resize_to_capacity(self) -> Self:
        """Return these jets in dense arrays that have one of few lengths, as a view if possible.

        A program that takes the arrays is compiled once per length. Collections are omitted.
        """
        jets = replace(self, collections={})
        start, stop = self._get_span()
        is_dense = self._is_dense(stop - start)
        capacity, length = _round_capacity(stop - start), len(self.constituents.mask)
        if is_dense and capacity <= length:
            start = min(start, length - capacity)
            return jets._slice_constituents(start, start + capacity)
        if is_dense:
            return self.concatenate([jets], round_capacity=True)
        indices = self._get_constituent_indices()
        indices = np.pad(indices, (0, _round_capacity(len(indices)) - len(indices)))
        return self.from_sizes(self._take_constituents(indices), self.sizes)

    def _get_span(self) -> tuple[int, int]:
        """Return the start and stop of the range of `constituents` that these jets refer to."""
        stop = int((self.starts + self.sizes).max(initial=0))
        return int(self.starts.min(initial=stop)), stop

    def _is_dense(self, span_length: int) -> bool:
        # If most of the span is in use, copying all of it is faster than a gather.
        return 2 * self.sizes.sum() >= span_length

    def _make_dense(self) -> Self:
        """Return these jets in arrays of which at least half is in use."""
        start, stop = self._get_span()
        if self._is_dense(stop - start):
            return self._slice_constituents(start, stop)
        return self.from_sizes(self.pack_constituents(), self.sizes, self.collections)

    def _slice_constituents(self, start: int, stop: int) -> Self:
        constituents = jax.tree.map(lambda x: x[start:stop], self.constituents)
        return replace(self, constituents=constituents, starts=self.starts - start)

    def _take_constituents(self, indices: np.ndarray) -> Jets:
        return jax.tree.map(lambda x: x.take(indices, axis=0), self.constituents)

    def _get_constituent_indices(self) -> np.ndarray:
        """Return the index in `constituents` of each constituent of these jets, in order."""
        # A cumulative sum of steps, because np.repeat holds the GIL.
        starts, sizes = self.starts[self.sizes > 0], self.sizes[self.sizes > 0]
        previous_last = np.concatenate([[0], starts + sizes - 1])[:-1]
        steps = np.ones(sizes.sum(), np.int64)
        steps[np.cumsum(sizes) - sizes] = starts - previous_last
        return np.cumsum(steps, out=steps)

    @property
    def fields(self) -> list[str]:
        return self.constituents.fields + qualify_fields(self.collections)

    def _map_collections(self, function: Callable[[Self], Any]) -> dict[str, Any]:
        results = {}
        for name, collection in self.collections.items():
            with locate_collection_errors(name):
                results[name] = function(collection)
        return results

    def with_collection_slots(self, slots: Mapping[str, int]) -> Self:
        """Return these jets with `slots[name]` as the padded length of each collection."""
        collections = {name: replace(x, slots=slots[name]) for name, x in self.collections.items()}
        return replace(self, collections=collections)

    def only(self, fields: Collection[str]) -> Self:
        """Return these jets with only their momenta and `fields`."""
        absent: dict[str, Any] = {name: None for name in OPTIONAL_FIELDS if name not in fields}
        extras = {name: x for name, x in self.constituents.extras.items() if name in fields}
        return replace(
            self,
            constituents=replace(self.constituents, **absent, extras=extras),
            collections=select_collections(self.collections, fields),
        )

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, rows: Any) -> Self:
        collections = {name: x[rows] for name, x in self.collections.items()}
        return replace(
            self, starts=self.starts[rows], sizes=self.sizes[rows], collections=collections
        )

    def pack_constituents(self) -> Jets:
        """Return the constituents of these jets alone, concatenated in order."""
        offsets = self.starts - (np.cumsum(self.sizes) - self.sizes)
        start = int(offsets[0]) if len(offsets) else 0
        if (offsets == start).all():
            return self._slice_constituents(start, start + self.sizes.sum()).constituents
        return self._take_constituents(self._get_constituent_indices())

    def compact(self, copy: bool = True) -> Self:
        """Return these jets alone, without masked entries between their constituents."""
        flat = self.pack_constituents()
        collections = self._map_collections(lambda x: x.compact(copy))
        if flat.mask.all():
            flat = jax.tree.map(np.copy, flat) if copy else flat
            return self.from_sizes(flat, self.sizes, collections)
        unmasked = jax.tree.map(lambda x: x.compress(flat.mask, axis=0), flat)
        return self.from_sizes(unmasked, self.sum(flat.mask, np.int64), collections)

    def padded(self, slots: int | None = None) -> Jets:
        """Return these jets padded with zeros, or truncated, to `slots` constituents."""
        slots = self.slots if slots is None else slots
        sizes = self.sizes.ravel()
        copied_length = min(slots, int(sizes.max(initial=1)))
        is_padding = np.arange(copied_length) >= sizes[:, None]

        def pad_array(values: np.ndarray) -> np.ndarray:
            slices = _gather_slices(_view_as_records(values), self.starts.ravel(), copied_length)
            slices[is_padding] = np.zeros((), slices.dtype)
            padded = allocate_aligned_zeros((len(sizes), slots), slices.dtype)
            padded[:, :copied_length] = slices
            return padded.view(values.dtype).reshape(*self.sizes.shape, slots, *values.shape[1:])

        jets = jax.tree.map(pad_array, self.constituents)
        jets.collections.update({name: x.padded() for name, x in self.collections.items()})
        return jets

    def sum(self, values: np.ndarray, dtype: type) -> np.ndarray:
        """Sum `values` over each jet. It has one row per constituent of `pack_constituents()`."""
        sums: np.ndarray = np.zeros((len(self), *values.shape[1:]), dtype)
        is_nonempty = self.sizes > 0
        starts = (np.cumsum(self.sizes) - self.sizes)[is_nonempty]
        sums[is_nonempty] = np.add.reduceat(values, starts, dtype=dtype)
        return sums

    def compute_columns(self, rows: Any = slice(None)) -> dict[str, np.ndarray]:
        """Compute the columns of `COMPUTED_COLUMNS` (pT, eta, ..., multiplicity) for `rows`."""
        jets = self[rows]
        flat = jets.pack_constituents()
        p4 = jets.sum(flat.p4, np.float64)
        values = kinematics.pt(p4), kinematics.eta(p4), kinematics.phi(p4), p4[:, 3]
        columns = [x.astype(np.float32) for x in (*values, kinematics.mass(p4))]
        return dict(zip(COMPUTED_COLUMNS, [*columns, jets.sum(flat.mask, np.int32)], strict=True))

    def check_values(self, locate: checks.JetLocator) -> None:
        """Raise `InputError` if a jet has too many constituents or a non-finite value."""
        checks.check_sizes(self.sizes, locate)
        self.constituents.check_values(self.starts, self.sizes, locate)
        self._map_collections(lambda x: x.check_values(locate))

    def validate(
        self, locate: checks.JetLocator = "jet {}".format, preserve_indices: bool = False
    ) -> Self:
        """Return these jets after validating their sizes, finiteness, coordinates and unit.

        Args:
            locate: formats a jet's index for error messages.
            preserve_indices: raise instead of compacting jets that masked entries make too long.
        """
        if self.collections:
            jets = replace(self, collections={}).validate(locate, preserve_indices)
            collections = self._map_collections(lambda x: x.validate(locate, preserve_indices))
            return replace(jets, collections=collections)
        if self.sizes.max(initial=0) > checks.MAX_CONSTITUENTS:
            compact_jets = self.compact()
            checks.check_sizes(compact_jets.sizes, locate)
            if preserve_indices:
                raise InputError(
                    f"jets has a constituent at index {self.sizes.max() - 1}, but the limit is "
                    f"{checks.MAX_CONSTITUENTS} constituents; Sample(jets) compacts them"
                )
            return compact_jets.validate(locate)
        self.check_values(locate)
        subset = self[:: len(self) // checks.CHECKED_JET_COUNT + 1].only(())
        padded = subset.padded(int(subset.sizes.max(initial=1)))
        checks.check_momenta(padded.p4, padded.mask)
        energy = self.constituents.p4[:, 3]
        if energy.min(initial=0) < 0:
            checks.check_not_negative(energy[self.constituents.mask], "energy")
        return self


def _round_capacity(length: int) -> int:
    """Round `length` up to 2**n or 1.5 * 2**n, and to at least 1024."""
    power = max(1024, 1 << (length - 1).bit_length())
    return power * 3 // 4 if 1024 < length <= power * 3 // 4 else power


def _view_as_records(values: np.ndarray) -> np.ndarray:
    """View each row as one item, which NumPy scatters several times as fast as a row."""
    if values.ndim == 1:
        return values
    return np.ascontiguousarray(values).view(f"V{values.itemsize * values.shape[1]}")[:, 0]


def _gather_slices(values: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Copy `values[start : start + length]` for each of `starts`, with zeros past the end."""
    last_start = len(values) - length  # of a slice that is entirely in bounds
    if last_start < 0:
        extended = np.concatenate([values, np.zeros(length, values.dtype)])
        return _gather_slices(extended, starts, length)
    slices = sliding_window_view(values, length)[np.minimum(starts, last_start)]
    is_out_of_bounds = starts > last_start
    if is_out_of_bounds.any():
        tail = np.concatenate([values[last_start:], np.zeros(length, values.dtype)])
        tail_starts = starts[is_out_of_bounds] - last_start
        slices[is_out_of_bounds] = _gather_slices(tail, tail_starts, length)
    return slices
