"""Small synthetic jets, and edge cases."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jetjax import Jets, Sample, Tagger, kinematics, nets

PHOTON = np.float32([3, 4, 0, 5])


@jax.jit
def stack_mass_and_pt(jets):
    return jnp.stack([jets.mass, jets.pt], axis=-1)


SIMPLE_TAGGER = Tagger(
    stack_mass_and_pt, lambda rngs: nets.DenseNet(2, [8], rngs=rngs), batch_size=64, epochs=3
)


def make_toy_jets(count, slots=24, seed=0, prongs=None, dtype=np.float32):
    """Generate jets of one to three prongs at any azimuth, with massive constituents."""
    rng = np.random.default_rng(seed)
    prongs = rng.integers(1, 4, count) if prongs is None else prongs
    prong_index = rng.integers(0, prongs[:, None], (count, slots))
    centers = rng.normal(0, 0.2, (2, count, 3))
    eta, phi = (
        np.take_along_axis(x, prong_index, 1) + rng.normal(0, 0.06, prong_index.shape)
        for x in centers
    )
    eta += rng.uniform(-2, 2, (count, 1))
    phi += rng.uniform(-np.pi, np.pi, (count, 1))
    pt = rng.lognormal(2.5, 1.1, prong_index.shape) + 1
    pt *= np.arange(slots) < rng.integers(slots // 2, slots - 1, (count, 1))
    p4 = kinematics.p4_from_ptetaphim(pt, eta, phi, 0.3 * (pt > 0)).astype(dtype)
    charge = rng.integers(-1, 2, pt.shape).astype(dtype)
    return Jets.from_p4(p4, charge=charge, vertex=rng.normal(0, 0.3, (*pt.shape, 3)).astype(dtype))


def make_toy_sample(count, seed=0):
    """Generate a sample of three-prong signal jets and one-prong background jets."""
    labels = np.arange(count) % 2
    return Sample(
        make_toy_jets(count, seed=seed, prongs=1 + 2 * labels), labels, radius=0.8, name="toys"
    )


def make_edge_case_jets(slots=24, dtype=np.float32):
    """Return degenerate jets, on which a naive implementation divides by zero."""
    # Each constituent is (pT, eta, phi).
    cases = [
        [],
        [(100, 0.5, 1)],
        [(100, 0, 3.1), (100, 0, -3.1)],
        [(50, 0.3, 0.2)] * 2,
        [(50, 0.3, 0.2)] * 4 + [(20, 0.1, 0.1)],
        [(10, x / 4, y / 4) for x in range(-1, 2) for y in range(-1, 2)],
        [(100, 0, 0), (20, 0.3, 0), (20, -0.3, 0), (5, 0.1, 0)],
        [(100, 4, 0), (100, -4, 0)],
        [(100, 0, 0), (100, 0, np.pi)],
        [(1000, 0, 0), (1e-8, 0.3, 0.3), (1e-6, -0.2, 0.1), (5, 0.1, 0)],
    ]
    padded = np.array([case + [(0, 0, 0)] * (slots - len(case)) for case in cases], dtype)
    charge = np.zeros(padded.shape[:2], dtype)
    charge[2::2, :2] = 1
    return Jets.from_ptetaphim(
        *padded.transpose(2, 0, 1), charge=charge, vertex=np.zeros_like(padded)
    )


def shuffle_constituents(jets, seed=0):
    """Permute the slots of each jet, and return the jets and the permutations."""
    order = np.random.default_rng(seed).random(jets.mask.shape).argsort(axis=-1)
    return jax.tree.map(lambda x: x[np.arange(len(x))[:, None], order], jets), order


def corrupt_padding(jets):
    """Fill the padding with NaN and infinity, bypassing the zeroing in `from_p4`."""
    fill_values = np.array([np.nan, 7, np.inf, -3], jets.p4.dtype)
    mask = jets.mask[..., None]
    return replace(
        jets,
        p4=np.where(mask, jets.p4, fill_values),
        vertex=np.where(mask, jets.vertex, fill_values[:3]),
        charge=np.where(jets.mask, jets.charge, fill_values[0]),
    )


def concatenate_jets(*parts):
    return jax.tree.map(lambda *x: np.concatenate(x), *parts)
