"""A sequence of jets whose constituents are in several parts, in memory or on disk."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import jax
import numpy as np
from joblib import cpu_count

from jetjax._runtime.threads import map_in_threads
from jetjax.data.columns import COMPUTED_COLUMNS, Columns
from jetjax.data.hashing import hash_jets
from jetjax.data.jet_collections import qualify_fields, select_collections
from jetjax.data.jets import Jets
from jetjax.data.ragged import RaggedJets
from jetjax.errors import prefix_errors

_MAX_THREADS = 8  # in a pass over all parts, where each thread holds one part in memory


class ChunkedFile(Protocol):
    """A file of jets that is read in chunks.

    Attributes:
        chunk_starts: the first row of each chunk, followed by the row count.
        collections: a reader of each further collection, with the same chunks.
    """

    name: str
    sizes: np.ndarray
    fields: list[str]
    chunk_starts: np.ndarray
    collections: Mapping[str, ChunkedFile]

    def read(self, chunks: list[int], fields: Collection[str]) -> Jets:
        """Read the concatenated constituents of `chunks`, with their momenta and `fields`."""

    def read_computed_columns(self) -> Columns:
        """Read the columns of `COMPUTED_COLUMNS`."""


class _FilePart:
    """Adapts a file to the subset of the `RaggedJets` interface that `LazyJets` uses."""

    def __init__(self, file: ChunkedFile) -> None:
        self._file = file
        self._constituent_fields = file.fields
        self.sizes = file.sizes
        self.slots = int(file.sizes.max(initial=1))
        self.collections = {name: _FilePart(x) for name, x in file.collections.items()}

    @property
    def fields(self) -> list[str]:
        return self._constituent_fields + qualify_fields(self.collections)

    def only(self, fields: Collection[str]) -> _FilePart:
        part = copy.copy(self)
        part._constituent_fields = [x for x in self._constituent_fields if x in fields]
        part.collections = select_collections(self.collections, fields)
        return part

    def __getitem__(self, rows: np.ndarray) -> RaggedJets:
        starts = self._file.chunk_starts
        chunks = np.flatnonzero(np.bincount(self.get_chunk_indices(rows))).tolist()
        ranges = [np.arange(*starts[chunk : chunk + 2]) for chunk in chunks]
        read_rows = np.concatenate([np.zeros(0, int), *ranges])
        jets = self._read_chunks(chunks, read_rows)
        with prefix_errors(self._file.name):
            jets.check_values(lambda index: f"jet {read_rows[index]}")
        return jets[np.searchsorted(read_rows, rows)]

    def _read_chunks(self, chunks: list[int], rows: np.ndarray) -> RaggedJets:
        collections = {name: x._read_chunks(chunks, rows) for name, x in self.collections.items()}
        constituents = self._file.read(chunks, self._constituent_fields)
        return RaggedJets.from_sizes(constituents, self.sizes[rows], collections)

    def get_chunk_indices(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._file.chunk_starts, rows, "right") - 1

    def compute_columns(self, rows: np.ndarray) -> Columns:
        return {name: values[rows] for name, values in self._file.read_computed_columns().items()}


Part = RaggedJets | _FilePart


@dataclass(frozen=True, eq=False)
class LazyJets:
    """Jet `i` is row `row[i]` of `parts[part[i]]`. Indexing and concatenation read no data.

    Attributes:
        collection_slots: the padded length of each collection that every part has.
    """

    parts: Sequence[Part]
    part: np.ndarray
    row: np.ndarray
    sizes: np.ndarray
    collection_slots: dict[str, int]

    @classmethod
    def from_parts(cls, parts: Sequence[Part]) -> Self:
        """Create a sequence of all the jets of `parts`, in order."""
        lengths = [len(part.sizes) for part in parts]
        return cls(
            parts,
            np.repeat(np.arange(len(parts), dtype=np.int32), lengths),
            np.concatenate([np.arange(length, dtype=np.int32) for length in lengths]),
            np.concatenate([part.sizes for part in parts], dtype=np.int32),
            _merge_slots([{key: x.slots for key, x in part.collections.items()} for part in parts]),
        )

    @classmethod
    def from_file(cls, file: ChunkedFile) -> Self:
        """Create a sequence of all the jets of `file`, without reading their constituents."""
        return cls.from_parts([_FilePart(file)])

    @classmethod
    def concatenate(cls, sequences: Sequence[Self]) -> Self:
        offsets = np.cumsum([0] + [len(x.parts) for x in sequences[:-1]]).tolist()
        return cls(
            [part for x in sequences for part in x.parts],
            np.concatenate([x.part + n for x, n in zip(sequences, offsets, strict=True)]),
            np.concatenate([x.row for x in sequences]),
            np.concatenate([x.sizes for x in sequences]),
            _merge_slots([x.collection_slots for x in sequences]),
        )

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, rows: Any) -> Self:
        selected = replace(self, part=self.part[rows], row=self.row[rows], sizes=self.sizes[rows])
        # Each of these cached properties costs a pass over the constituents.
        if "hashes" in vars(self):
            vars(selected)["hashes"] = self.hashes[:, rows]
        if "computed_columns" in vars(self):
            vars(selected)["computed_columns"] = {
                key: x[rows] for key, x in self.computed_columns.items()
            }
        return selected

    def only(self, fields: Collection[str]) -> Self:
        """Return these jets with only their momenta and `fields`. The others are never read."""
        parts = [part.only(fields) for part in self.parts]
        slots = {
            name: x for name, x in self.collection_slots.items() if name in parts[0].collections
        }
        return replace(self, parts=parts, collection_slots=slots)

    def with_collection_slots(self, slots: dict[str, int]) -> Self:
        """Return these jets with other padded lengths, which must hold `collection_sizes`."""
        jets = copy.copy(self)  # unlike `replace`, this keeps the cached properties
        vars(jets)["collection_slots"] = slots
        return jets

    @cached_property
    def collection_sizes(self) -> Columns:
        if not self.collection_slots:
            return {}
        return self._map_parts(
            lambda part, rows: {x: part.collections[x].sizes[rows] for x in self.collection_slots}
        )

    @property
    def slots(self) -> int:
        return max(part.slots for part in self.parts)

    @cached_property
    def fields(self) -> list[str]:
        """The optional fields and extras that every part has."""
        return [x for x in self.parts[0].fields if all(x in part.fields for part in self.parts)]

    @property
    def chunks(self) -> np.ndarray:
        """An id per jet that is equal for jets that are read from disk together."""

        def get_chunk_indices(part: Part, rows: np.ndarray) -> np.ndarray:
            return part.get_chunk_indices(rows) if isinstance(part, _FilePart) else rows

        return self.part.astype(np.int64) << 32 | self._map_parts(get_chunk_indices)

    def argsort_by_storage(self) -> np.ndarray:
        """Return the indices that put these jets in the order in which they are stored."""
        keys = self.part.astype(np.int64)
        keys <<= 32
        keys |= self.row
        return np.argsort(keys, kind="stable")

    def read(self, thread_count: int = 1, round_capacity: bool = False) -> RaggedJets:
        """Read these jets into memory, one part per thread.

        Args:
            round_capacity: as for `RaggedJets.concatenate`.
        """

        def read_group(group: tuple[np.ndarray, Part]) -> tuple[np.ndarray, RaggedJets]:
            indices, part = group
            return indices, part[self.row[indices]].only(self.fields)

        groups = map_in_threads(read_group, self._group_by_part(), thread_count)
        indices, parts = zip(*groups, strict=True)
        if len(parts) == 1:
            return parts[0].with_collection_slots(self.collection_slots)
        order = np.argsort(np.concatenate(indices), kind="stable")
        jets = RaggedJets.concatenate(parts, round_capacity)[order]
        return jets.with_collection_slots(self.collection_slots)

    @cached_property
    def computed_columns(self) -> Columns:
        columns = self._map_parts(lambda part, rows: part.compute_columns(rows))
        return {name: columns[name] for name in COMPUTED_COLUMNS}

    @cached_property
    def hashes(self) -> np.ndarray:
        return np.stack(self._map_parts(lambda part, rows: hash_jets(part[rows].only(self.fields))))

    def _map_parts(self, function: Callable[[Part, np.ndarray], Any]) -> Any:
        """Call `function(part, rows)` for each part, and merge the results in the jets' order."""
        groups = list(self._group_by_part())
        thread_count = min(cpu_count(), _MAX_THREADS)
        results = map_in_threads(lambda x: function(x[1], self.row[x[0]]), groups, thread_count)
        order = np.argsort(np.concatenate([indices for indices, _ in groups]), kind="stable")
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[order], *results)

    def _group_by_part(self) -> Iterator[tuple[np.ndarray, Part]]:
        """Yield the indices of the jets in each part, and the part; one group if there is none."""
        order = np.argsort(self.part, kind="stable")
        for indices in np.split(order, np.flatnonzero(np.diff(self.part[order])) + 1):
            yield indices, self.parts[self.part[indices[0]] if len(indices) else 0]


def _merge_slots(slots: Sequence[Mapping[str, int]]) -> dict[str, int]:
    """Return the maximum padded length, at least 1, of each collection that all mappings have."""
    shared = [name for name in slots[0] if all(name in x for x in slots)]
    return {name: max(1, *(x[name] for x in slots)) for name in shared}
