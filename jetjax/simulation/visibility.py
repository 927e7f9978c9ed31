"""Classification of stable particles as detectable or invisible, by the PDG numbering scheme.

The classification does not use the charge that an id's digits imply, because that would turn dark
matter into tracks: 52, 4900211 and 5000521 all decode as charged.
"""

import numpy as np

NEUTRINOS = (12, 14, 16)
_NEUTRAL_AND_COLORLESS = {*NEUTRINOS, 18, 23, 25, 32, 33, 35, 36, 39, 45, 46}
_DARK_MATTER = range(51, 61)
_CHARGED = {*range(1, 9), 11, 13, 15, 17, 24, 34, 37, 41, 42}
_GLUON = 21
# Block numbers, |id| // 100,000.
_HIDDEN_VALLEY_BLOCK = 49
_MODEL_BLOCKS = (50, 90)  # where model files define their particles


def is_visible(pdg_ids: np.ndarray) -> np.ndarray:
    """Return True for photons, and for particles that are charged, colored or made of quarks.

    >>> is_visible(np.array([22, -12, 1000022, 1000993, 1000010020])).tolist()
    [True, False, False, True, True]
    """
    unique_ids, inverse = np.unique(abs(pdg_ids), return_inverse=True)
    return np.array([_is_visible(abs_id) for abs_id in unique_ids.tolist()], bool)[inverse]


def _is_visible(abs_id: int) -> bool:
    block, suffix = divmod(abs_id, 100_000)
    if abs_id < 100:
        return abs_id not in _NEUTRAL_AND_COLORLESS and abs_id not in _DARK_MATTER
    if abs_id >= 10**7:  # nuclei and Q-balls
        return True
    if suffix < 100:  # the partner of a Standard Model particle, such as a stau
        is_colored = suffix == _GLUON and block != _HIDDEN_VALLEY_BLOCK
        return block not in _MODEL_BLOCKS and (suffix in _CHARGED or is_colored)
    is_dark_hadron = block in (_HIDDEN_VALLEY_BLOCK, _MODEL_BLOCKS[0])
    return not (is_dark_hadron or suffix == 99_999)  # all nines is a placeholder id
