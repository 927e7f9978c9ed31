"""The definitions of "the same jet" and "the same event", within a sample and across samples.

Two jets are the same if their constituents' three-momenta agree within float32 rounding, in any
order. Two jets are from the same event if they have the same `event_id`, unless their `run` or
`lumi` columns differ. An empty jet matches no other jet. Events that share pile-up collisions, by
their column `pileup_pool`, count as one event.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from jetjax.data.columns import POOL_COLUMN, Columns
from jetjax.data.hashing import splitmix64
from jetjax.data.sample import Sample
from jetjax.data.signatures import SIGNATURE_SIZE, hash_signatures

# An experiment's event number is unique only within its run or luminosity block.
_EVENT_SCOPE_COLUMNS = ("run", "lumi")
_SIGNATURE_COLUMNS = tuple(f"signature_{index}" for index in range(SIGNATURE_SIZE))


def merge_event_ids(
    event_ids: np.ndarray,
    fingerprints: np.ndarray,
    signatures: np.ndarray | None = None,
    columns: Columns | None = None,
) -> np.ndarray:
    """Give events that contain the same jet, or share a pile-up pool, the minimum of their ids.

    Args:
        event_ids, fingerprints: those of `Sample`, shape (jet_count,).
        signatures: those of `Sample`. Without them, only bitwise equal jets are matched.
        columns: the per-jet columns, of which only `pileup_pool` is read.

    Returns:
        The merged id of each jet, shape (jet_count,).
    """
    pairs = np.hstack([_find_duplicates(key) for key in _iterate_keys(fingerprints, signatures)])
    jet_count = len(event_ids)
    pool_ids = _get_pool_ids(columns or {}, jet_count)
    # A pool's id is that of its first event, which need not have a jet in this sample.
    pooled = np.flatnonzero(pool_ids)
    event_ids = np.concatenate([event_ids, pool_ids[pooled].astype(event_ids.dtype)])
    pairs = np.hstack([pairs, [pooled, jet_count + np.arange(len(pooled))]])
    if not pairs.size:
        return event_ids
    from scipy.sparse import coo_array, csgraph  # slow to import

    unique_ids, event_index = np.unique(event_ids, return_inverse=True)
    edges = np.ones(len(pairs[0]), np.bool_), tuple(event_index[pairs])
    graph = coo_array(edges, (len(unique_ids), len(unique_ids)))
    _, component = csgraph.connected_components(graph, directed=False)
    _, first_event = np.unique(component, return_index=True)
    return unique_ids[first_event][component][event_index[:jet_count]]


@dataclass(frozen=True, eq=False, repr=False)
class JetIndex:
    """An index of jets, such as those that a run was trained on, for membership tests.

    Attributes:
        fingerprint, event_id: those of each jet, shape (jet_count,).
        signature: shape (jet_count, SIGNATURE_SIZE). It is NaN for jets that releases up to 0.2.0
            stored, which are matched by fingerprint and event alone.
        event_scope: the columns `run` and `lumi`, if every jet has them.
        pool_id: the column `pileup_pool`, if any jet has a pool.
    """

    fingerprint: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    event_id: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    signature: np.ndarray = field(default_factory=lambda: np.zeros((0, SIGNATURE_SIZE), np.float32))
    event_scope: Columns = field(default_factory=dict)
    pool_id: np.ndarray | None = None

    @classmethod
    def from_sample(cls, sample: Sample) -> Self:
        """Index the jets of `sample`."""
        event_ids = sample.event_ids.view(np.int64)  # one dtype, also for uint64 ids
        event_scope = _get_event_scope(sample.per_jet)
        pool_ids = _get_pool_ids(sample.per_jet, len(sample))
        pool_id = pool_ids if pool_ids.any() else None
        return cls(sample.fingerprints, event_ids, sample.signatures, event_scope, pool_id)

    @classmethod
    def from_columns(cls, columns: Columns) -> Self:
        """Invert `to_columns`. Format 1 stored only `fingerprint`, and 0.2.0 added `event_id`."""
        fingerprint = columns["fingerprint"]
        undefined = np.full(len(fingerprint), np.nan, np.float32)
        signature = np.stack([columns.get(name, undefined) for name in _SIGNATURE_COLUMNS], axis=1)
        event_id = columns.get("event_id", np.zeros_like(fingerprint))
        event_scope = _get_event_scope(columns)
        return cls(fingerprint, event_id, signature, event_scope, columns.get(POOL_COLUMN))

    def to_columns(self) -> Columns:
        """Return the one-dimensional columns that a run stores."""
        columns = {"fingerprint": self.fingerprint, "event_id": self.event_id}
        columns.update(zip(_SIGNATURE_COLUMNS, np.ascontiguousarray(self.signature.T), strict=True))
        if self.pool_id is not None:
            columns[POOL_COLUMN] = self.pool_id
        return columns | self.event_scope

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self.fingerprint):,} jets>"

    def merge_with(self, other: Self) -> Self:
        """Return the index of the jets of both."""
        if not len(self.fingerprint):
            return other
        first, second = self.to_columns(), other.to_columns()
        if POOL_COLUMN in first | second:
            for columns in (first, second):
                columns[POOL_COLUMN] = _get_pool_ids(columns, len(columns["fingerprint"]))
        names = [name for name in first if name in second]
        return self.from_columns({x: np.concatenate([first[x], second[x]]) for x in names})

    def contains_jets_or_events(self, sample: Sample) -> np.ndarray:
        """Return whether each jet of `sample` is an indexed jet, or is from the event of one."""
        return self.contains_jets(sample) | self.contains_events(sample)

    def contains_jets(self, sample: Sample) -> np.ndarray:
        """Return whether each jet of `sample` is the same as an indexed jet."""
        is_match = np.zeros(len(sample), bool)
        if not len(self.fingerprint):
            return is_match
        for keys, indexed_keys in zip(
            _iterate_keys(sample.fingerprints, sample.signatures),
            _iterate_keys(self.fingerprint, self.signature),
            strict=True,
        ):
            is_match |= _is_member(keys, indexed_keys) & (keys != 0)
        return is_match

    def contains_events(self, sample: Sample) -> np.ndarray:
        """Return whether each jet of `sample` shares its event or pool with an indexed jet."""
        scope = _get_event_scope(sample.per_jet)
        names = [name for name in scope if name in self.event_scope]
        keys = _hash_events(sample.event_ids, (scope[name] for name in names))
        indexed_keys = _hash_events(self.event_id, (self.event_scope[name] for name in names))
        # An empty jet's default id is its row index, and format 1's missing ids are stored as 0.
        is_missing = (self.event_id == 0) & np.isnan(self.signature[:, 0])
        indexed_keys = indexed_keys[(self.fingerprint != 0) & ~is_missing]
        is_match = _is_member(keys, indexed_keys) & (sample.fingerprints != 0)
        if self.pool_id is not None:
            pool_ids = _get_pool_ids(sample.per_jet, len(sample))
            is_match |= _is_member(pool_ids, self.pool_id[self.pool_id != 0])
        return is_match


def _get_pool_ids(columns: Columns, jet_count: int) -> np.ndarray:
    """Return each jet's pile-up pool, or 0 if it has none."""
    if POOL_COLUMN in columns and columns[POOL_COLUMN].dtype.kind in "iu":
        return columns[POOL_COLUMN].astype(np.int64)
    return np.zeros(jet_count, np.int64)


def _get_event_scope(columns: Columns) -> Columns:
    return {
        name: columns[name].astype(np.int64)
        for name in _EVENT_SCOPE_COLUMNS
        if name in columns and columns[name].dtype.kind in "iu"
    }


def _hash_events(event_ids: np.ndarray, scope: Iterable[np.ndarray]) -> np.ndarray:
    keys = event_ids.astype(np.uint64)
    for column in scope:
        keys = splitmix64(keys) ^ column.astype(np.uint64)
    return keys


def _iterate_keys(fingerprints: np.ndarray, signatures: np.ndarray | None) -> Iterator[np.ndarray]:
    """Yield arrays of keys. Two jets are the same if they share a nonzero key in any array."""
    yield fingerprints
    if signatures is not None:
        yield from hash_signatures(signatures)


def _find_duplicates(keys: np.ndarray) -> np.ndarray:
    """Return pairs of indices, shape (2, pair_count), that chain all equal nonzero keys."""
    order = np.argsort(keys)
    sorted_keys = keys[order]
    repeats = np.flatnonzero((sorted_keys[1:] == sorted_keys[:-1]) & (sorted_keys[1:] != 0))
    return np.stack([order[repeats], order[repeats + 1]])


def _is_member(keys: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Compute `np.isin` by binary search, which is several times as fast for 64-bit hashes."""
    if not len(reference):
        return np.zeros(len(keys), bool)
    reference = np.sort(reference)
    return reference.take(np.searchsorted(reference, keys), mode="clip") == keys
