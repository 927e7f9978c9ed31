"""Twelve jets, as the columns of padded, jagged and wide tables."""

import awkward as ak
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from jetjax import kinematics
from tests.toys import make_toy_jets

JETS = make_toy_jets(12)
P4 = JETS.p4.astype(float)
MASK = JETS.mask
PT = kinematics.pt(P4)
PADDED = {"pt": PT, "eta": kinematics.eta(P4), "phi": kinematics.phi(P4), "energy": P4[..., 3]}
LISTS = {name: ak.unflatten(x[MASK], MASK.sum(axis=1)) for name, x in PADDED.items()}
COLUMNS = {name: name for name in PADDED}
WIDE = {f"{x}_{n}": P4[:, n, k] for n in range(24) for k, x in enumerate(("PX", "PY", "PZ", "E"))}
LABELS = np.arange(12) % 2


def assert_expected_jets(sample):
    assert_array_equal(sample.jets.multiplicity, JETS.multiplicity)
    assert_allclose(sample.jets.p4[sample.jets.mask], P4[MASK], rtol=1e-5, atol=1e-4)
