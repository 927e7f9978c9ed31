"""Code shared by the Delphes and NanoAOD readers: collections, event headers and stored jets."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from jetjax.data.columns import Columns
from jetjax.data.jets import Jets
from jetjax.data.particles import Events, Particles, compute_event_ids, is_truth
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.io.sources import UNSTORED, JetChunk
from jetjax.io.tables.root import read_branch, read_flat, read_sizes

EVENTS_PER_TASK = 1000  # when clustering jets
EVENTS_PER_CHUNK = 5000  # when reading stored jets


class Collection:
    """The branches that share `prefix`, each read on demand as a flat array over `entries`."""

    def __init__(self, branches: dict[str, Any], prefix: str, entries: range) -> None:
        self.entries = entries
        self._branches = branches
        self._prefix = prefix
        self._values: Columns = {}
        self._counts: Columns = {}

    @property
    def fields(self) -> list[str]:
        prefix = self._prefix
        return [name.removeprefix(prefix) for name in self._branches if name.startswith(prefix)]

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._branches

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._values:
            self._values[name] = read_flat(self._get_branch(name), self.entries)
        return self._values[name]

    def get(self, name: str, default: Any) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def read_counts(self, name: str) -> np.ndarray:
        """Return the number of values of branch `name` in each event."""
        if name not in self._counts:
            self._counts[name] = read_sizes(self._get_branch(name), self.entries)
        return self._counts[name]

    def read_event_indices(self, name: str) -> np.ndarray:
        """Return, for each value of branch `name`, the index of its event within `entries`."""
        return np.repeat(np.arange(len(self.entries)), self.read_counts(name))

    def read_ragged(self, name: str) -> ak.Array:
        return read_branch(self._get_branch(name), self.entries)

    def _get_branch(self, name: str) -> Any:
        if name not in self:
            raise InputError(f"has no branch {self._prefix}{name}")
        return self._branches[self._prefix + name]


class EventHeaders(NamedTuple):
    """The event numbers, weights and extra per-event columns of a range of entries."""

    entries: range
    numbers: np.ndarray
    weights: np.ndarray
    columns: Columns

    @classmethod
    def from_branches(
        cls, entries: range, numbers: Any, weights: Any, columns: Columns
    ) -> EventHeaders:
        """Build the headers. Missing `numbers` default to the entries, and `weights` to 1."""
        numbers = numbers if len(numbers) == len(entries) else np.array(entries)
        weights = weights.astype(float) if len(weights) == len(entries) else np.ones(len(entries))
        if not np.isfinite(weights).all():
            row = np.isfinite(weights).argmin()
            raise InputError(
                f"the event at entry {entries[row]}: its weight is not finite: {weights[row]}"
            )
        return cls(entries, numbers, weights, columns | {"event": numbers})

    def format_location(self, row: int) -> str:
        return f"event {self.numbers[row]} (at entry {self.entries[row]})"

    def validate_particles(self, particles: Particles) -> None:
        particles.validate_momenta(lambda row: f"{self.format_location(row)}: ")

    def build_events(
        self, particles: Particles, truth: Particles | None, is_detected: bool
    ) -> Events:
        self.validate_particles(particles)
        ids = compute_event_ids(self.numbers, particles)
        return Events(ids, self.weights, particles, truth, is_detected, self.columns)


class StoredJets(NamedTuple):
    """The jets that a file stores for a range of entries.

    Attributes:
        constituents: the concatenated constituents of the complete jets.
        sizes: the constituent count of each jet, or 0 if any of its constituents is not stored.
        event: the index of each jet's event within the range.
        columns: per-jet branches.
    """

    constituents: Jets
    sizes: np.ndarray
    event: np.ndarray
    columns: Columns

    def build_chunk(
        self, headers: EventHeaders, ids: np.ndarray, truth: Particles | None, **metadata: Any
    ) -> JetChunk:
        """Return the complete jets and a count of the others. `metadata` goes to `from_flat`."""
        rows = np.flatnonzero(self.sizes)
        event = self.event[rows]
        jet_index = rows - np.searchsorted(self.event, event)
        columns = {name: values[event] for name, values in headers.columns.items()}
        columns["entry"] = headers.entries.start + event
        columns["jet_index"] = jet_index.astype(np.int32)
        sample = Sample.from_flat(
            self.constituents,
            self.sizes[rows],
            slice(None),
            lambda jet: f"{headers.format_location(event[jet])}, jet {jet_index[jet]}",
            weights=headers.weights[event],
            event_ids=ids[event],
            per_jet=columns | {name: values[rows] for name, values in self.columns.items()},
            **metadata,
        )
        counts = Counter({"events": len(headers.entries), UNSTORED: len(self.sizes) - len(rows)})
        return JetChunk(sample, counts, event, truth)


def split_into_tasks(event_count: int) -> Iterator[range]:
    """Yield consecutive entry ranges of up to `EVENTS_PER_TASK` events."""
    for start in range(0, event_count, EVENTS_PER_TASK):
        yield range(start, min(start + EVENTS_PER_TASK, event_count))


def require_complete_jet(
    chunks: Iterable[JetChunk], collection: str, hint: str
) -> Iterator[JetChunk]:
    """Yield `chunks`, then raise `InputError` if there were jets and none was complete."""
    complete_count = incomplete_count = 0
    for chunk in chunks:
        complete_count += len(chunk.sample)
        incomplete_count += chunk.counts[UNSTORED]
        yield chunk
    if incomplete_count and not complete_count:
        raise InputError(
            f"stores the constituents of none of its {incomplete_count} {collection} jets; {hint}"
        )


def select_truth(record: Particles, status: np.ndarray, mother: np.ndarray) -> Particles:
    """Return the particles of a generator record that jets can be matched to.

    Args:
        mother: the index of each particle's mother within its event, or a negative number.
    """
    event_start = np.searchsorted(record.event, record.event, "left")
    event_stop = np.searchsorted(record.event, record.event, "right")
    daughters = np.flatnonzero((mother >= 0) & (event_start + mother < event_stop))
    mothers = (event_start + mother)[daughters]
    has_copy = np.zeros(len(record), bool)
    has_copy[mothers[record.pdg_id[mothers] == record.pdg_id[daughters]]] = True
    return record[is_truth(record.pdg_id, status, has_copy) & np.isfinite(record.p4).all(axis=1)]
