"""Jet-level inputs that several taggers share."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jetjax._compile import cached_jit
from jetjax.data.jets import Jets


@cached_jit()
def compute_jet_kinematics(jets: Jets) -> Float[Array, "jets 3"]:
    """Return each jet's pT in TeV, pseudorapidity and azimuth."""
    return jnp.stack([jets.pt / 1000, jets.eta, jets.phi], axis=-1)


def compute_log_pt(jets: Jets) -> Float[Array, "jets"]:
    """Return ln((pT + 1 GeV) / 700 GeV) of each jet."""
    return jnp.log((jets.pt + 1) / 700)
