"""Identification of the stored jets in an array that an analysis has cut, sorted or modified.

NanoEvents keeps no index of a jet, so jets are matched by the hashes of their values.
"""

from collections.abc import Iterable

import numpy as np

from jetjax.data.hashing import splitmix64
from jetjax.data.nanoaod.links import LinkedJets, Table, sum_segments
from jetjax.errors import InputError

DIRECTION_FIELDS = ("eta", "phi")  # energy corrections do not change these
# At NanoAOD's precision, about 1 of 1,000 jets in a large chunk shares its direction with another.
_TIE_BREAKING_FIELDS = ("pt", "mass", "rawFactor", "area", "tau1", "nConstituents")


def hash_rows(columns: Iterable[np.ndarray], seeds: np.ndarray | None = None) -> np.ndarray:
    """Hash each row of `columns` at float32 precision, continuing from the hashes `seeds`."""
    hashes = np.zeros((), np.uint64) if seeds is None else seeds
    for values in columns:
        hashes = splitmix64(hashes ^ values.astype(np.float32).view(np.uint32))
    return hashes


def hash_linked_jets(linked: LinkedJets) -> np.ndarray:
    """Hash the directions of each jet's candidates, in any order."""
    return sum_segments(hash_rows(map(linked.read_candidates, DIRECTION_FIELDS)), linked.sizes)


def find_rows(hashes: np.ndarray, stored_hashes: np.ndarray) -> np.ndarray | None:
    """Return the first row of `stored_hashes` with each of `hashes`, or None if one is absent."""
    unique_hashes, first_rows = np.unique(stored_hashes, return_index=True)
    indices = np.searchsorted(unique_hashes, hashes)
    if (indices == len(unique_hashes)).any() or (unique_hashes[indices] != hashes).any():
        return None
    return first_rows[indices]


def match_jets(jets: Table, linked: LinkedJets) -> np.ndarray:
    """Return the row in `linked.jets` of each of `jets`.

    Without any jets, as for a typetracer, it reads every field that it may otherwise need.
    """
    stored, name = linked.jets, linked.table.jets
    hashes, stored_hashes = (hash_rows(x[y] for y in DIRECTION_FIELDS) for x in (jets, stored))
    rows = find_rows(hashes, stored_hashes)
    if rows is None:
        raise InputError(
            f"some of these jets have the eta and phi of no {name} in their NanoEvents; pass jets "
            "of one chunk of events, with these two fields unchanged"
        )
    for field in _TIE_BREAKING_FIELDS:
        if len(rows) and not _has_ties(hashes, stored_hashes, np.arange(len(stored_hashes))):
            return rows
        if field in jets and field in stored:
            refined = hash_rows([jets[field]], hashes), hash_rows([stored[field]], stored_hashes)
            if (refined_rows := find_rows(*refined)) is not None:  # else the field was modified
                rows, (hashes, stored_hashes) = refined_rows, refined
    if len(hashes) and np.array_equal(hashes, stored_hashes):  # no selection was made
        return np.arange(len(hashes))
    momentum_hashes = hash_rows(map(linked.read_candidates, ("pt", *DIRECTION_FIELDS)))
    if _has_ties(hashes, stored_hashes, sum_segments(momentum_hashes, linked.sizes)):
        raise InputError(
            f"several {name} jets with different constituents have the same direction and fields, "
            f"so a selection of them is ambiguous; compute on events.{name} before selecting"
        )
    return rows


def _has_ties(hashes: np.ndarray, stored_hashes: np.ndarray, values: np.ndarray) -> bool:
    """Return whether any of `hashes` matches stored rows that differ in `values`."""
    _, first_rows, groups = np.unique(stored_hashes, return_index=True, return_inverse=True)
    return bool(np.isin(stored_hashes[values != values[first_rows][groups]], hashes).any())
