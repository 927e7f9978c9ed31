"""JetClass's input variables for ParticleNet and the Particle Transformer (arXiv:2202.03772).

A jet's axis, pT and energy are those of the sum of all its constituents.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jetjax import kinematics
from jetjax.data.jets import Jets
from jetjax.errors import InputError, check_choice

_PAIR_LOG_FLOOR = 1e-8  # the minimum argument of the logarithms in `compute_pair_inputs`
_PARTICLE_TYPES = ("isChargedHadron", "isNeutralHadron", "isPhoton", "isElectron", "isMuon")
_NON_HADRON_PDG_IDS = {"isPhoton": 22, "isElectron": 11, "isMuon": 13}


class Variable(NamedTuple):
    """An entry of `FORMULAS`, standardised as clip((value - centre) * scale, low, high)."""

    name: str
    centre: float = 0.0
    scale: float = 1.0
    low: float = -inf
    high: float = inf

    def __call__(self, jets: Jets) -> Float[Array, "jets slots"]:
        values = jnp.asarray(FORMULAS[self.name](jets), jets.p4.dtype)
        return jnp.clip((values - self.centre) * self.scale, self.low, self.high)


def _compute_floored_log(x: Array, floor: float = 1e-18) -> Array:
    return jnp.log(jnp.maximum(x, floor))


def _compute_deta(jets: Jets) -> Array:
    """Return the offset in eta from the jet axis, positive towards larger |eta|."""
    offset = kinematics.eta(jets.p4) - jets.eta[:, None]
    return jnp.where(jets.eta[:, None] < 0, -offset, offset)


def _compute_dphi(jets: Jets) -> Array:
    return kinematics.delta_phi(kinematics.phi(jets.p4), jets.phi[:, None])


def _get_charge(jets: Jets) -> Array:
    jets.require("charge", by="this tagger")
    return jnp.asarray(jets.charge)


def _make_type_formula(name: str) -> Callable[[Jets], Array]:
    def has_type(jets: Jets) -> Array:
        if jets.pdg_id is None and name in jets.extras:  # JetClass's files store these flags
            return jets.extras[name]
        jets.require("charge", "pdg_id", by="this tagger")
        pdg_id = abs(jnp.asarray(jets.pdg_id))
        if name in _NON_HADRON_PDG_IDS:
            return pdg_id == _NON_HADRON_PDG_IDS[name]
        is_hadron = (pdg_id != 22) & (pdg_id != 11) & (pdg_id != 13)
        return is_hadron & ((jets.charge != 0) == (name == "isChargedHadron"))

    return has_type


def _make_track_formula(name: str) -> Callable[[Jets], Array]:
    def get_track_values(jets: Jets) -> Array:
        if name not in jets.extras:
            raise InputError(
                f"this tagger needs each constituent's {name}, in mm, which is not in these jets' "
                f"extras {sorted(jets.extras)}; the detector cms-tracks measures it"
            )
        return jnp.where(_get_charge(jets) != 0, jnp.asarray(jets.extras[name], jets.p4.dtype), 0)

    return get_track_values


# The keys are JetClass's variable names, without the prefix "part_".
FORMULAS: dict[str, Callable[[Jets], Array]] = {
    "pt_log": lambda jets: _compute_floored_log(kinematics.pt(jets.p4)),
    "e_log": lambda jets: _compute_floored_log(jets.p4[..., 3]),
    "logptrel": lambda jets: (
        _compute_floored_log(kinematics.pt(jets.p4)) - _compute_floored_log(jets.pt[:, None])
    ),
    "logerel": lambda jets: (
        _compute_floored_log(jets.p4[..., 3]) - _compute_floored_log(jets.total_p4[:, 3:])
    ),
    "deltaR": lambda jets: kinematics.safe_sqrt(
        _compute_deta(jets) ** 2 + _compute_dphi(jets) ** 2
    ),
    "deta": _compute_deta,
    "dphi": _compute_dphi,
    "charge": _get_charge,
    **{name: _make_type_formula(name) for name in _PARTICLE_TYPES},
    **{name: _make_track_formula(name) for name in ("d0val", "d0err", "dzval", "dzerr")},
    "d0": lambda jets: jnp.tanh(FORMULAS["d0val"](jets)),
    "dz": lambda jets: jnp.tanh(FORMULAS["dzval"](jets)),
}

_KINEMATIC_INPUTS = (
    "pt_log:1.7:0.7:-5:5,e_log:2:0.7:-5:5,logptrel:-4.7:0.7:-5:5,logerel:-4.7:0.7:-5:5,"
    "deltaR:0.2:4:-5:5"
)
_IDENTIFICATION_INPUTS = ",".join(("charge", *_PARTICLE_TYPES))
_TRACK_INPUTS = "d0,d0err:0:1:0:1,dz,dzerr:0:1:0:1"
PUBLISHED_INPUTS = {
    "kin": f"{_KINEMATIC_INPUTS},deta,dphi",
    "kinpid": f"{_KINEMATIC_INPUTS},{_IDENTIFICATION_INPUTS},deta,dphi",
    "full": f"{_KINEMATIC_INPUTS},{_IDENTIFICATION_INPUTS},{_TRACK_INPUTS},deta,dphi",
}


def parse_variables(inputs: str) -> tuple[Variable, ...]:
    """Parse "kin", "kinpid" or "full", or a list such as "pt_log:1.7:0.7,deta,dphi".

    >>> len(parse_variables("full")), parse_variables("pt_log:1.7:0.7,deta")[0]
    (17, Variable(name='pt_log', centre=1.7, scale=0.7, low=-inf, high=inf))
    """
    variables = []
    for entry in PUBLISHED_INPUTS.get(inputs, inputs).split(",") if inputs else ():
        name, *numbers = entry.strip().split(":")
        if name not in FORMULAS:
            check_choice("inputs", entry, [*PUBLISHED_INPUTS, "or list some of", *FORMULAS])
        try:
            variables.append(Variable(name, *map(float, numbers)))
        except TypeError, ValueError:
            raise InputError(
                f"the entry {entry!r} of `inputs` is not NAME:CENTRE:SCALE:LOW:HIGH"
            ) from None
    return tuple(variables)


def format_variables(variables: Sequence[Variable]) -> str:
    """Format `variables` as the text that `parse_variables` reads."""
    for name in PUBLISHED_INPUTS:
        if parse_variables(name) == tuple(variables):
            return name
    return ",".join(x.name if x == Variable(x.name) else ":".join(map(str, x)) for x in variables)


def particle_inputs(jets: Jets, inputs: str = "kin") -> Float[Array, "jets slots inputs"]:
    """Compute the standardized inputs of each particle that ParticleNet and ParT take.

    Args:
        jets: jets with one batch axis.
        inputs: "kin" for 7 kinematic variables, "kinpid" to add charge and particle type, "full"
            to add impact parameters as well, or a list such as "pt_log:1.7:0.7,deta,dphi".

    Returns:
        An array of shape (jets, slots, inputs), in the order of `jets`; 0 in the padding.

    >>> particle_inputs(Jets.from_ptetaphim([[30.0, 10.0]], [[0.1, -0.3]], [[0.0, 0.0]])).shape
    (1, 2, 7)
    """
    values = compute_particle_inputs(jets.cleaned(), parse_variables(inputs))
    return jnp.where(jets.mask[..., None], values, 0)


def pair_inputs(jets: Jets) -> Float[Array, "jets slots slots 4"]:
    """Compute the inputs of each pair of particles that ParT takes.

    Args:
        jets: jets with one batch axis.

    Returns:
        ln kT, ln z, ln dR and ln m^2, with momenta in GeV and each argument at least 1e-8. The
        shape is (jets, slots, slots, 4), and a pair with padding is 0.

    >>> pair_inputs(Jets.from_ptetaphim([[30.0, 10.0]], [[0.1, -0.3]], [[0.0, 0.0]])).shape
    (1, 2, 2, 4)
    """
    pair_mask = jets.mask[:, :, None] & jets.mask[:, None]
    return jnp.where(pair_mask[..., None], compute_pair_inputs(jets.cleaned().p4), 0)


def argsort_by_pt(jets: Jets) -> Array:
    """Return the indices of each jet's constituents by decreasing pT, with the padding last."""
    keys = jnp.where(jets.mask, -kinematics.pt_squared(jets.p4), jnp.inf)
    return jnp.argsort(lax.stop_gradient(keys), axis=1)


def select_hardest(jets: Jets, max_count: int, *values: Array) -> tuple[Array, ...]:
    """Return the mask and `values` of the `max_count` hardest constituents; 0 in the padding."""
    order = argsort_by_pt(jets)[:, :max_count]
    mask = jnp.take_along_axis(jets.mask, order, axis=1)
    selected = (jnp.take_along_axis(x, order[..., None], axis=1) for x in values)
    return mask, *(jnp.where(mask[..., None], x, 0) for x in selected)


def compute_particle_inputs(
    jets: Jets, variables: Sequence[Variable]
) -> Float[Array, "jets slots inputs"]:
    if not variables:
        return jnp.asarray(jets.p4)[..., :0]
    return jnp.stack([variable(jets) for variable in variables], axis=-1)


def compute_pair_inputs(
    p4: Float[Array, "jets slots 4"], precise_mass: bool = True
) -> Float[Array, "jets slots slots 4"]:
    """Return ln kT, ln z, ln dR and ln m^2, in GeV, of each pair, the diagonal included."""

    def broadcast_to_pairs(values: Array) -> tuple[Array, Array]:
        return values[:, :, None], values[:, None]

    pt1, pt2 = broadcast_to_pairs(kinematics.pt(p4))
    y1, y2 = broadcast_to_pairs(kinematics.rapidity(p4))
    phi1, phi2 = broadcast_to_pairs(kinematics.phi(p4))
    angle = kinematics.safe_sqrt(kinematics.delta_r_squared(y1, phi1, y2, phi2))
    # The compiler may round two copies of one direction differently, so set the diagonal to 0.
    angle = jnp.where(_make_diagonal_mask(p4), 0, angle)
    softer_pt = jnp.minimum(pt1, pt2)
    values = (
        softer_pt * angle,
        kinematics.safe_divide(softer_pt, pt1 + pt2),
        angle,
        _compute_pair_masses_squared(p4) if precise_mass else _compute_naive_masses_squared(p4),
    )
    return _compute_floored_log(jnp.stack(values, axis=-1), _PAIR_LOG_FLOOR)


def _make_diagonal_mask(p4: Array) -> Bool[Array, "1 slots slots"]:
    return jnp.eye(p4.shape[1], dtype=bool)[None]


def _compute_naive_masses_squared(p4: Array) -> Float[Array, "jets slots slots"]:
    """Return E^2 - p^2 with weaver's rounding errors, which dominate for nearly collinear pairs."""
    total = p4[:, :, None] + p4[:, None]
    # The maximum rounds each square, which a fused multiply-add would not.
    px, py, pz, energy = jnp.unstack(jnp.maximum(total * total, 1e-30), axis=-1)
    return energy - (px + py + pz)


def _compute_pair_masses_squared(p4: Array) -> Float[Array, "jets slots slots"]:
    """Use m^2 = (E1 + E2) (m1^2 / E1 + m2^2 / E2) + E1 E2 (v1 - v2)^2, to avoid cancellation."""
    *momenta, energy = jnp.unstack(p4, axis=-1)
    mass_terms = kinematics.safe_divide(_compute_mass_squared(p4), energy)
    velocities = (kinematics.safe_divide(p, energy) for p in momenta)
    velocity_terms = jnp.where(
        _make_diagonal_mask(p4), 0, sum((v[:, :, None] - v[:, None]) ** 2 for v in velocities)
    )
    first, second = energy[:, :, None], energy[:, None]
    return (first + second) * (
        mass_terms[:, :, None] + mass_terms[:, None]
    ) + first * second * velocity_terms


def _compute_mass_squared(p4: Float[Array, "jets slots 4"]) -> Float[Array, "jets slots"]:
    """Return m^2, which for a massless particle is only the rounding error of its four-momentum.

    The nets still take its logarithm, so it must be identical on every device. Its gradient is 0.
    """
    squared = kinematics.precise_mass_squared(p4)
    return jnp.where(kinematics.mass(p4) > 0, squared, lax.stop_gradient(squared))
