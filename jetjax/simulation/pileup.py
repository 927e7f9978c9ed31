"""The overlay of minimum-bias collisions on hard events.

Simulating every collision would take most of the time. So `EVENTS_PER_POOL` consecutive events draw
from one pool, which no other event uses. An event draws without replacement, so its own pile-up has
exactly the distribution of independent collisions. The column `pileup_pool` keeps the jets of a
pool in one split.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jetjax import kinematics
from jetjax.data.columns import POOL_COLUMN
from jetjax.data.hashing import compute_digest
from jetjax.data.particles import PILEUP_FLAG, Events, Particles, concatenate_particles
from jetjax.errors import InputError
from jetjax.simulation import pythia
from jetjax.simulation.visibility import is_visible

EVENTS_PER_POOL = 32
MAX_PILEUP = 300
BEAM_SPOT_LENGTH = 53.0  # mm: the standard deviation of z in Delphes's CMS pile-up card
_MAX_ETA = 5.0  # the edge of the calorimeters

# Without multiparton interactions inside diffractive systems, Pythia initializes in 0.6 s instead
# of 7 s. The mean multiplicity changes by less than 2%.
_MINIMUM_BIAS_SETTINGS = ("SoftQCD:inelastic = on", "Diffraction:mMinPert = 1e6")
_BEAM_NAMES = (
    "ida",
    "idb",
    "frametype",
    "ecm",
    "ea",
    "eb",
    "pxa",
    "pya",
    "pza",
    "pxb",
    "pyb",
    "pzb",
)
_INHERITED_PREFIXES = (*(f"beams:{name}=" for name in _BEAM_NAMES), "tune:", "particledecays:")
_PROTON = 2212


def validate_pileup(pileup: float) -> None:
    """Raise `InputError` unless the mean number of collisions is within the limits."""
    if not 0 <= pileup <= MAX_PILEUP:
        raise InputError(f"`pileup` must be from 0 to {MAX_PILEUP}, got {pileup}")


def build_minimum_bias_settings(settings: Sequence[str]) -> tuple[str, ...]:
    """Return Pythia's settings for pile-up, with the beams, tune and decay limits of `settings`."""
    inherited = [
        line
        for line in settings
        if "=".join(line.replace("=", " ").split()).lower().startswith(_INHERITED_PREFIXES)
    ]
    generator = pythia.configure_pythia(inherited)
    beam_ids = generator.mode("Beams:idA"), generator.mode("Beams:idB")
    if any(abs(pdg_id) != _PROTON for pdg_id in beam_ids):
        raise InputError(f"`pileup` requires proton beams, but their PDG ids are {beam_ids}")
    return *inherited, *_MINIMUM_BIAS_SETTINGS


class _Pool(NamedTuple):
    """Collisions, and how the events of the pool use them.

    Attributes:
        particles: those of all collisions; their `event` is the collision's index.
        counts: the number of collisions of each event, shape (EVENTS_PER_POOL,).
    """

    pool_id: int
    particles: Particles
    counts: np.ndarray


class PileupOverlay:
    """Adds pile-up to the consecutive batches of one task, independently of the batch size.

    Args:
        settings: the result of `build_minimum_bias_settings`.
        mean_count: the mean of the Poisson distribution of the collisions per event.
        seed: the seed of the task's hard events.
    """

    def __init__(self, settings: Sequence[str], mean_count: float, seed: int) -> None:
        self._mean_count = mean_count
        self._seed = int(compute_digest(f"pileup {float(mean_count)} {seed}".encode()), 16)
        self._generator: Any = pythia.start_pythia(settings, self._seed)
        self._pool: _Pool | None = None

    def add_pileup(self, events: Events) -> Events:
        """Return `events` with the pile-up after each event's own particles, and its columns."""
        hard = events.particles
        parts = [replace(hard, extras={PILEUP_FLAG: np.zeros(len(hard), bool)})]
        pool_ids = events.ids - events.ids % EVENTS_PER_POOL
        counts = np.zeros(len(events), np.int32)
        for index, (event_id, pool_id) in enumerate(zip(events.ids, pool_ids, strict=True)):
            if self._pool is None or self._pool.pool_id != pool_id:
                self._pool = self._generate_pool(int(pool_id))
            counts[index] = self._pool.counts[event_id - pool_id]
            rng = np.random.default_rng([self._seed, event_id, 1])
            parts.append(_draw_collisions(self._pool, int(counts[index]), index, rng))
        particles = concatenate_particles(parts)
        return replace(
            events,
            particles=particles[np.argsort(particles.event, kind="stable")],
            per_event=events.per_event | {"pileup_count": counts, POOL_COLUMN: pool_ids},
            has_overlay=True,
        )

    def _generate_pool(self, pool_id: int) -> _Pool:
        rng = np.random.default_rng([self._seed, pool_id])
        counts = rng.poisson(self._mean_count, EVENTS_PER_POOL)
        particles = pythia.generate_particles(self._generator, _get_pool_size(counts))
        is_accepted = abs(particles.p4[:, 2]) < np.sinh(_MAX_ETA) * kinematics.pt(particles.p4)
        return _Pool(pool_id, particles[is_accepted & is_visible(particles.pdg_id)], counts)


def _get_pool_size(counts: np.ndarray) -> int:
    return max(EVENTS_PER_POOL, int(counts.max()))


def _draw_collisions(pool: _Pool, count: int, event: int, rng: np.random.Generator) -> Particles:
    """Return `count` distinct collisions, each with a new azimuth and a new vertex."""
    collisions = rng.choice(_get_pool_size(pool.counts), count, replace=False)
    starts, stops = np.searchsorted(pool.particles.event, [collisions, collisions + 1])
    sizes = stops - starts
    particles = pool.particles[np.arange(sizes.sum()) + np.repeat(stops - sizes.cumsum(), sizes)]
    assert particles.vertex is not None
    rotation = np.repeat(np.exp(2j * np.pi * rng.random(count)), sizes)
    for vectors in (particles.p4, particles.vertex):  # in place: indexing has copied them
        transverse = (vectors[:, 0] + 1j * vectors[:, 1]) * rotation
        vectors[:, 0], vectors[:, 1] = transverse.real, transverse.imag
    # The origin is the vertex of the hard collision, which lies in the same beam spot.
    hard_z, *vertex_z = rng.normal(0, BEAM_SPOT_LENGTH, 1 + count)
    particles.vertex[:, 2] += np.repeat(np.subtract(vertex_z, hard_z), sizes)
    flags = {PILEUP_FLAG: np.ones(len(particles), bool)}
    return replace(particles, event=np.full(len(particles), event), extras=flags)
