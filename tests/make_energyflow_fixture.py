"""Write fixtures/energyflow.npz, EnergyFlow's values for two toy jets. Requires `energyflow`."""

import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np

from tests.toys import make_toy_jets

if __name__ == "__main__":
    sys.modules["wasserstein"] = MagicMock()  # unused, and its import fails with NumPy 2
    import energyflow

    jets = make_toy_jets(2, slots=16)
    p4, values = np.asarray(jets.p4, float), {}
    for degree in (4, 7):
        efp_set = energyflow.EFPSet(f"d<={degree}", measure="hadr", beta=0.5, coords="epxpypz")
        momenta = (np.roll(x[mask], 1, axis=1) for x, mask in zip(p4, jets.mask, strict=True))
        values[f"degree_{degree}"] = np.array(list(map(efp_set.compute, momenta)))
    names = [list(x.ndk) for x in efp_set.efps]
    np.savez_compressed(Path(__file__).parent / "fixtures/energyflow", p4=p4, ndk=names, **values)
