"""Parameters of the CMS detector, from Delphes 3.5.1's `delphes_card_CMS.tcl`.

The functions assume that invisible particles have already been removed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

TRACKER_RADIUS = 1290.0  # mm
TRACKER_HALF_LENGTH = 3000.0  # mm
MAGNETIC_FIELD = 3.8  # T

_ELECTRON = 11
_MUON = 13


def _get_species_index(pdg_id: np.ndarray) -> np.ndarray:
    """Return 0 for a hadron, 1 for an electron and 2 for a muon."""
    return (abs(pdg_id) == _ELECTRON) + 2 * (abs(pdg_id) == _MUON)


def get_track_efficiency(pdg_id: np.ndarray, pt: np.ndarray, eta: np.ndarray) -> np.ndarray:
    """Return the probability that each charged particle is reconstructed as a track."""
    # Axes: species; |eta| bins with edges 1.5, 2.5; pT bins with edges 0.1, 1, 100 GeV.
    table = np.array(
        [
            [[0, 0.70, 0.95, 0.95], [0, 0.60, 0.85, 0.85], [0, 0, 0, 0]],
            [[0, 0.73, 0.95, 0.99], [0, 0.50, 0.83, 0.90], [0, 0, 0, 0]],
            [[0, 0.75, 0.99, 0.99], [0, 0.70, 0.98, 0.98], [0, 0, 0, 0]],
        ]
    )
    eta_bin = np.searchsorted([1.5, 2.5], abs(eta))
    pt_bin = np.searchsorted([0.1, 1, 100], pt)
    is_high_pt_muon = (abs(pdg_id) == _MUON) & (pt > 1000)
    suppression = np.where(is_high_pt_muon, np.exp(0.5 - 5e-4 * pt), 1)
    return table[_get_species_index(pdg_id), eta_bin, pt_bin] * suppression


def get_track_resolution(pdg_id: np.ndarray, pt: np.ndarray, eta: np.ndarray) -> np.ndarray:
    """Return the relative resolution sigma(pT) / pT of each track."""
    # Axes: species; |eta| bins with edges 0.5, 1.5.
    constant = np.array([[0.06, 0.10, 0.25], [0.03, 0.05, 0.15], [0.01, 0.015, 0.025]])
    slope = np.array([[1.3e-3, 1.7e-3, 3.1e-3], [1.3e-3, 1.7e-3, 3.1e-3], [1e-4, 1.5e-4, 3.5e-4]])
    index = _get_species_index(pdg_id), np.searchsorted([0.5, 1.5], abs(eta))
    return np.hypot(constant[index], slope[index] * pt).clip(max=1)


class Calorimeter(NamedTuple):
    """The segmentation and response of one calorimeter layer.

    Attributes:
        phi_cell_counts: the number of cells in the eta ring whose upper edge is each `eta_edges`.
        energy_fraction: maps PDG ids to the fraction of the energy that the layer absorbs.
        resolution: maps (E, eta) to sigma(E), in GeV.
        neutral_id: the PDG id of the layer's neutral candidates.
    """

    eta_edges: np.ndarray
    phi_cell_counts: np.ndarray
    energy_fraction: Callable[[np.ndarray], np.ndarray]
    resolution: Callable[[np.ndarray, np.ndarray], np.ndarray]
    min_energy: float
    min_significance: float
    neutral_id: int


def _make_rings(edges_by_cell_count: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    edges = np.concatenate(list(edges_by_cell_count.values()))
    cell_counts = np.repeat(
        list(edges_by_cell_count), [len(x) for x in edges_by_cell_count.values()]
    )
    return np.sort(edges), cell_counts[np.argsort(edges)]


def _mirror_edges(*edges: float) -> np.ndarray:
    return np.concatenate([edges, np.negative(edges)])


def _get_ecal_fraction(pdg_id: np.ndarray) -> np.ndarray:
    abs_id = abs(pdg_id)
    return np.isin(abs_id, (_ELECTRON, 22, 111)) + 0.3 * np.isin(abs_id, (310, 3122))


def _get_hcal_fraction(pdg_id: np.ndarray) -> np.ndarray:
    return np.where(abs(pdg_id) == _MUON, 0, 1 - _get_ecal_fraction(pdg_id))


def _get_ecal_resolution(energy: np.ndarray, eta: np.ndarray) -> np.ndarray:
    scale = np.where(abs(eta) <= 1.5, 1 + 0.64 * eta**2, 2.16 + 5.6 * (abs(eta) - 2) ** 2)
    central = scale * np.sqrt((0.008 * energy) ** 2 + 0.11**2 * energy + 0.40**2)
    return np.where(abs(eta) <= 2.5, central, np.sqrt((0.107 * energy) ** 2 + 2.08**2 * energy))


def _get_hcal_resolution(energy: np.ndarray, eta: np.ndarray) -> np.ndarray:
    constant, stochastic = np.where(abs(eta) <= 3, [[0.05], [1.5]], [[0.13], [2.7]])
    return np.sqrt((constant * energy) ** 2 + stochastic**2 * energy)


_FORWARD_EDGES = _mirror_edges(3.125, 3.3, 3.475, 3.65, 3.825, 4, 4.175, 4.35)
_ECAL_BARREL_EDGES = 0.0174 * np.arange(-85, 87)
_ECAL_ENDCAP_STEPS = 0.0174 * np.arange(1, 85)
_HCAL_ENDCAP_EDGES = _mirror_edges(1.74, 1.83, 1.93, 2.043, 2.172, 2.322, 2.5, 2.65, 2.868, 2.95)

ECAL = Calorimeter(
    *_make_rings(
        {
            360: np.r_[_ECAL_BARREL_EDGES, _ECAL_ENDCAP_STEPS - 2.958, _ECAL_ENDCAP_STEPS + 1.4964],
            36: np.r_[_FORWARD_EDGES, _mirror_edges(4.525, 4.7, 5), -2.958],
        }
    ),
    _get_ecal_fraction,
    _get_ecal_resolution,
    min_energy=0.5,
    min_significance=2.0,
    neutral_id=22,
)
HCAL = Calorimeter(
    *_make_rings(
        {
            72: 0.087 * np.arange(-18, 20),
            36: np.r_[_FORWARD_EDGES, _HCAL_ENDCAP_EDGES, -1.653, 4.525],
            18: np.r_[_mirror_edges(4.7, 5), -4.525],
        }
    ),
    _get_hcal_fraction,
    _get_hcal_resolution,
    min_energy=1.0,
    min_significance=1.0,
    neutral_id=130,
)
