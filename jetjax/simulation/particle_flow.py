"""Fast detector simulation: Delphes's particle-flow algorithm, vectorized over a batch of events.

Each random number is a hash of the seed, the event id, and the particle or cell index, so an
event's candidates are independent of its batch.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jetjax import kinematics
from jetjax.data.hashing import splitmix64
from jetjax.data.particles import (
    PILEUP_FLAG,
    Events,
    Particles,
    concatenate_particles,
    get_candidate_pdg_ids,
)
from jetjax.simulation import cms_card
from jetjax.simulation.cms_card import Calorimeter
from jetjax.simulation.impact_parameters import smear_impact_parameters
from jetjax.simulation.propagation import Trajectories, is_inside_tracker, propagate_particles


class _Tracks(NamedTuple):
    rows: np.ndarray  # indices of the generator particles
    pt: np.ndarray
    eta: np.ndarray
    resolution: np.ndarray  # sigma(pT) / pT


def simulate_detector(events: Events, seed: int, with_impact_parameters: bool = False) -> Particles:
    """Return massless particle-flow candidates: per event, tracks, photons, neutral hadrons.

    If the particles have the extra `is_pileup`, so do the candidates.

    Args:
        with_impact_parameters: add smeared impact parameters as extras, and replace each track's
            true vertex with the perigee that they describe. The momenta are unaffected. The extra
            `true_displacement` retains the distance of the true vertex from the origin, in mm.
    """
    particles = events.particles
    if particles.vertex is None:
        particles = replace(particles, vertex=np.zeros((len(particles), 3)))
    has_pt = kinematics.pt_squared(particles.p4) > 1e-9
    particles = particles[is_inside_tracker(particles) & has_pt]
    keys = splitmix64(splitmix64(events.ids) ^ splitmix64(np.array([seed])))
    trajectories = propagate_particles(particles)
    tracks = uncorrected_tracks = _simulate_tracker(particles, trajectories.eta, keys)
    neutrals = []
    for layer in (cms_card.ECAL, cms_card.HCAL):
        layer_neutrals, scale = _simulate_calorimeter(layer, particles, trajectories, tracks, keys)
        neutrals.append(layer_neutrals)
        tracks = tracks._replace(pt=tracks.pt * scale)
    tracked = particles[tracks.rows]
    phi = trajectories.perigee_phi[tracks.rows]
    p4 = kinematics.p4_from_ptetaphim(tracks.pt, tracks.eta, phi, 0.0)
    pdg_id = get_candidate_pdg_ids(tracked.pdg_id, tracked.charge)
    charged = Particles(tracked.event, p4, pdg_id, tracked.charge, tracked.vertex)
    if PILEUP_FLAG in tracked.extras:
        charged.extras[PILEUP_FLAG] = tracked.extras[PILEUP_FLAG]
    if with_impact_parameters:
        charged = _add_impact_parameters(charged, uncorrected_tracks, trajectories, keys)
        neutrals = [
            replace(
                x, extras=dict.fromkeys(charged.extras, np.zeros(len(x), np.float32)) | x.extras
            )
            for x in neutrals
        ]
    candidates = concatenate_particles([charged, *neutrals])
    return candidates[np.argsort(candidates.event, kind="stable")]


def _simulate_tracker(particles: Particles, outer_eta: np.ndarray, keys: np.ndarray) -> _Tracks:
    """Apply the tracking efficiency and the pT resolution to the charged particles."""
    rows = np.flatnonzero(particles.charge)
    event, pdg_id, p4 = particles.event[rows], particles.pdg_id[rows], particles.p4[rows]
    uniform, *noise = _sample_uniform(keys[event], _index_within_event(event), stream=0, count=3)
    true_pt = kinematics.pt(p4)
    resolution = cms_card.get_track_resolution(pdg_id, true_pt, outer_eta[rows])
    pt = true_pt * _sample_log_normal(resolution, *noise)
    is_reconstructed = uniform < cms_card.get_track_efficiency(pdg_id, true_pt, outer_eta[rows])
    return _Tracks(*(x[is_reconstructed] for x in (rows, pt, kinematics.eta(p4), resolution)))


def _add_impact_parameters(
    charged: Particles, tracks: _Tracks, trajectories: Trajectories, keys: np.ndarray
) -> Particles:
    indices = _index_within_event(charged.event)
    uniforms = _sample_uniform(keys[charged.event], indices, stream=1, count=4)
    noise = _sample_normal(1.0, uniforms[:2], uniforms[2:])
    d0, dz = trajectories.d0[tracks.rows], trajectories.dz[tracks.rows]
    smeared = smear_impact_parameters(d0, dz, tracks.pt, tracks.eta, noise)
    extras = {name: values.astype(np.float32) for name, values in smeared._asdict().items()}
    assert charged.vertex is not None
    extras["true_displacement"] = np.linalg.norm(charged.vertex, axis=1).astype(np.float32)
    perigee = smeared.get_perigee(trajectories.perigee_phi[tracks.rows])
    return replace(charged, vertex=perigee, extras=extras | charged.extras)


def _simulate_calorimeter(
    layer: Calorimeter,
    particles: Particles,
    trajectories: Trajectories,
    tracks: _Tracks,
    keys: np.ndarray,
) -> tuple[Particles, np.ndarray]:
    """Return the layer's neutral candidates, and its correction factor for each track's pT."""
    # Assign hits to cells. A cell's key packs its event, eta ring (10 bits) and phi sector (10).
    fraction = layer.energy_fraction(particles.pdg_id)
    ring = np.searchsorted(layer.eta_edges, trajectories.eta)
    hits = np.flatnonzero((fraction > 0) & (ring > 0) & (ring < len(layer.eta_edges)))
    turns = (trajectories.phi[hits] / (2 * np.pi) + 0.5) % 1
    sector = (turns * layer.phi_cell_counts[ring[hits]]).astype(int)
    cells, hit_cell = np.unique(
        particles.event[hits].astype(int) << 20 | ring[hits] << 10 | sector, return_inverse=True
    )
    event, ring, sector = cells >> 20, cells >> 10 & 1023, cells & 1023
    eta_low, eta_high = layer.eta_edges[ring - 1], layer.eta_edges[ring]
    eta_center = (eta_low + eta_high) / 2
    eta_jitter, phi_jitter, *noise = _sample_uniform(
        keys[event], cells & 0xFFFFF, stream=layer.neutral_id, count=4
    )

    # Smear each cell's energy, and apply the thresholds.
    hit_energy = (fraction * particles.p4[:, 3])[hits]
    energy = np.bincount(hit_cell, hit_energy, len(cells)).astype(float)
    energy *= _sample_log_normal(layer.resolution(energy, eta_center) / energy, *noise)
    sigma = layer.resolution(energy, eta_center)
    energy[energy < np.maximum(layer.min_energy, layer.min_significance * sigma)] = 0

    # Sum the energy of the tracks that point to each cell.
    _, track_indices, hit_indices = np.intersect1d(
        tracks.rows, hits, assume_unique=True, return_indices=True
    )
    track_cell, rows = hit_cell[hit_indices], hits[hit_indices]
    momentum = (tracks.pt * np.cosh(tracks.eta))[track_indices]
    deposits = np.hypot(momentum, kinematics.mass(particles.p4[rows])) * fraction[rows]
    deposit_errors = tracks.resolution[track_indices] * deposits
    track_energy = np.bincount(track_cell, deposits, len(cells))
    variance = np.bincount(track_cell, deposit_errors**2, len(cells))

    # A significant excess becomes a neutral candidate. Otherwise the tracks are rescaled to the
    # weighted mean of the two measurements.
    excess = energy - track_energy
    min_excess = layer.min_significance * np.sqrt(variance + sigma**2)
    is_neutral = excess > np.maximum(layer.min_energy, min_excess)
    combined = track_energy + np.where(is_neutral, 0, excess * variance / (variance + sigma**2))
    scale = np.ones(len(tracks.pt))
    scale[track_indices] = combined[track_cell] / track_energy[track_cell]

    eta = (eta_low + eta_jitter * (eta_high - eta_low))[is_neutral]
    phi = (2 * np.pi * ((sector + phi_jitter) / layer.phi_cell_counts[ring] - 0.5))[is_neutral]
    p4 = kinematics.p4_from_ptetaphim(excess[is_neutral] / np.cosh(eta), eta, phi, 0.0)
    pdg_id = np.full(len(p4), layer.neutral_id)
    charge = np.zeros(len(p4), np.float32)
    neutrals = Particles(event[is_neutral], p4, pdg_id, charge, np.zeros((len(p4), 3)))
    if PILEUP_FLAG in particles.extras:
        # A candidate is pile-up if most of its cell's energy is. Tracked particles are subtracted
        # from the cell, so they decide only if it has no other.
        votes = np.where(particles.extras[PILEUP_FLAG][hits], hit_energy, -hit_energy)
        votes[hit_indices] *= 1e-9
        neutrals.extras[PILEUP_FLAG] = np.bincount(hit_cell, votes, len(cells))[is_neutral] > 0
    return neutrals, scale


def _index_within_event(event: np.ndarray) -> np.ndarray:
    return np.arange(len(event)) - np.searchsorted(event, event)


def _sample_uniform(keys: np.ndarray, indices: np.ndarray, stream: int, count: int) -> np.ndarray:
    """Return (count, len(indices)) counter-based uniform samples in (0, 1)."""
    counters = (stream << 48 | indices << 8) + np.arange(count)[:, None]
    return ((splitmix64(keys ^ splitmix64(counters)) >> np.uint64(12)) + 0.5) / 2.0**52


def _sample_log_normal(std: np.ndarray, u1: np.ndarray, u2: np.ndarray) -> np.ndarray:
    """Transform two uniform samples to a log-normal one of mean 1 and standard deviation `std`."""
    variance = np.log1p(std**2)
    return np.exp(_sample_normal(variance, u1, u2) - variance / 2)


def _sample_normal(variance: np.ndarray | float, u1: np.ndarray, u2: np.ndarray) -> np.ndarray:
    """Transform two uniform samples to a normal one of mean 0 (Box-Muller)."""
    return np.sqrt(-2 * variance * np.log(u1)) * np.cos(2 * np.pi * u2)
