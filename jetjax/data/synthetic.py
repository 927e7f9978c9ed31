"""Synthetic jets with every field, for self-checks that must not depend on an input file."""

from functools import partial
from typing import Any

import numpy as np

from jetjax.data.jets import Jets
from jetjax.kinematics import p4_from_ptetaphim

_TRACK_EXTRAS = ("d0val", "d0err", "dzval", "dzerr")
_NEUTRAL_PDG_IDS = (22, 22, 130)
_CHARGED_PDG_IDS = (211, 211, 211, 11, 13)


def make_synthetic_jets(
    count: int, slots: int, radius: float = 0.8, pt: tuple[float, float] = (500, 1000)
) -> Jets:
    """Generate deterministic jets, of which jet `i` has `1 + i % 3` prongs.

    Args:
        count: the number of jets.
        slots: the padded length. Each jet fills at least half of it.
        radius: the jet radius, which scales the angular spread.
        pt: the range of the scalar sum of the constituents' pT, in GeV.
    """
    rng = np.random.default_rng(0)
    draw_normal: Any = partial(rng.normal, 0, size=(count, slots))
    prong_index = rng.integers(0, 1 + np.arange(count)[:, None] % 3, (count, slots))

    def draw_coordinate(max_center: float) -> np.ndarray:
        offsets = np.take_along_axis(draw_normal(0.15), prong_index, 1) + draw_normal(0.08)
        return radius * offsets + rng.uniform(-max_center, max_center, (count, 1))

    eta = draw_coordinate(1.5)
    phi = draw_coordinate(np.pi)
    mask = np.arange(slots) < rng.integers(slots // 2, slots, (count, 1))
    pt_fractions = np.exp(draw_normal(1.3)) * mask
    pt_fractions /= pt_fractions.sum(axis=1, keepdims=True)
    charge = rng.integers(-1, 2, mask.shape)
    p4 = p4_from_ptetaphim(pt_fractions * rng.uniform(*pt, (count, 1)), eta, phi, 0.14 * mask)
    vertex = np.stack([draw_normal(0.1) for _ in range(3)], axis=-1)
    pdg_id = np.where(
        charge, rng.choice(_CHARGED_PDG_IDS, mask.shape), rng.choice(_NEUTRAL_PDG_IDS, mask.shape)
    )
    extras = {name: abs(draw_normal(0.05)).astype(np.float32) for name in _TRACK_EXTRAS}
    return Jets.unchecked(p4, charge=charge, vertex=vertex, pdg_id=pdg_id, extras=extras)
