"""Collision events as flat NumPy arrays, as produced by the simulation and the event readers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

import jax
import numpy as np

from jetjax import kinematics
from jetjax.data.hashing import splitmix64
from jetjax.errors import InputError

PILEUP_FLAG = "is_pileup"  # the extra that marks the particles of overlaid collisions


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Particles:
    """The concatenated particles of a batch of events.

    Attributes:
        event: (particle_count,) index of each particle's event in the batch, non-decreasing.
        p4: (particle_count, 4) four-momenta (px, py, pz, E) in GeV.
        vertex: (particle_count, 3) production vertices in mm.
    """

    event: np.ndarray
    p4: np.ndarray
    pdg_id: np.ndarray
    charge: np.ndarray
    vertex: np.ndarray | None = None
    extras: dict[str, np.ndarray] = field(default_factory=dict)

    def __getitem__(self, index: Any) -> Self:
        rows = np.flatnonzero(index) if index.dtype == bool else index
        return jax.tree.map(lambda values: values.take(rows, axis=0), self)

    def __len__(self) -> int:
        return len(self.event)

    def validate_momenta(self, format_prefix: Callable[[int], str] = lambda event: "") -> None:
        """Raise `InputError` on a non-finite momentum, which would crash FastJet.

        Args:
            format_prefix: maps an event index to the prefix of the error message.
        """
        invalid_rows = np.flatnonzero(~np.isfinite(self.p4.sum(axis=1)))
        if len(invalid_rows):
            row = invalid_rows[0]
            event = self.event[row]
            index = row - np.searchsorted(self.event, event)
            raise InputError(
                f"{format_prefix(event)}final-state particle {index} has a momentum that is "
                f"not finite: {self.p4[row].tolist()}"
            )


@dataclass(frozen=True)
class Events:
    """A batch of events.

    Attributes:
        particles: the final state.
        truth: the particles that jets can be matched to, if the source has them.
        is_detected: whether `particles` are reconstructed candidates and not generator particles.
        per_event: columns with one value per event, which are broadcast to its jets.
        omitted_counts: the number of particles that the reader omitted, by reason.
        has_overlay: whether jetjax added pile-up, which the extra `is_pileup` marks.
    """

    ids: np.ndarray
    weights: np.ndarray
    particles: Particles
    truth: Particles | None = None
    is_detected: bool = False
    per_event: dict[str, np.ndarray] = field(default_factory=dict)
    omitted_counts: dict[str, int] = field(default_factory=dict)
    has_overlay: bool = False

    def __len__(self) -> int:
        return len(self.ids)


def concatenate_particles(parts: list[Particles]) -> Particles:
    """Concatenate every field of `parts`, without sorting by event."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def compute_event_ids(event_numbers: np.ndarray, particles: Particles) -> np.ndarray:
    """Return int64 event ids: a hash of the particles above the low 32 bits of the event number.

    Event numbers alone repeat between files. The hash is coarse, so that it is independent of the
    file's format and units.
    """
    pt = kinematics.pt(particles.p4)
    return hash_event_ids(event_numbers, particles.event, pt, particles.pdg_id)


def hash_event_ids(
    event_numbers: np.ndarray, event: np.ndarray, pt: np.ndarray, pdg_id: np.ndarray
) -> np.ndarray:
    """Return the ids of `compute_event_ids` from each particle's event index, pT and PDG id."""
    hashes = splitmix64(np.rint(np.bincount(event, pt, len(event_numbers))))
    np.add.at(hashes, event, splitmix64(pdg_id))
    high_bits = (hashes >> np.uint64(33)).astype(np.int64) << 32
    return high_bits | (event_numbers.astype(np.int64) & 0xFFFFFFFF)


def is_truth(pdg_ids: np.ndarray, status: np.ndarray, has_copy: np.ndarray) -> np.ndarray:
    """Return the mask of the generator particles that jets can be matched to.

    A parton shower emits light partons in all directions, so those qualify only in the hard
    process (status 3 or 23). Of any other particle, the last copy qualifies.
    """
    is_light_parton = (abs(pdg_ids) <= 5) | (pdg_ids == 21)
    return np.where(is_light_parton, np.isin(abs(status), (3, 23)), ~has_copy)


def get_charges(pdg_ids: np.ndarray) -> np.ndarray:
    """Return the electric charge of each PDG id in units of e, or 0 for an unknown id."""
    unique_ids, inverse = np.unique(pdg_ids, return_inverse=True)
    unique_charges = np.array([_get_charge(pdg_id) for pdg_id in unique_ids.tolist()], np.float32)
    return unique_charges[inverse.reshape(pdg_ids.shape)]


def get_candidate_pdg_ids(pdg_ids: np.ndarray, charge: np.ndarray) -> np.ndarray:
    """Map PDG ids to particle-flow types: electron, muon, photon, ±211 or 130 for a hadron."""
    hadron_ids = np.where(charge == 0, 130, 211 * np.sign(charge).astype(int))
    return np.where(np.isin(abs(pdg_ids), (11, 13, 22)), pdg_ids, hadron_ids)


@cache
def _get_charge(pdg_id: int) -> float:
    from particle import PDGID  # slow to import

    return PDGID(pdg_id).charge or 0.0
