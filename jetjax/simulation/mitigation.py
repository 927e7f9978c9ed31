"""Pile-up mitigation before jet finding: the `mitigation` of `generate` and `convert`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from jetjax import kinematics
from jetjax._kernels import pileup as kernels
from jetjax.data.particles import Particles
from jetjax.errors import InputError, check_choice
from jetjax.simulation.impact_parameters import ImpactParameters

NonNegative = Annotated[float, msgspec.Meta(ge=0, le=1e6)]


class Mitigation(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="method"):
    """A method and its options, which are those of the feature of the same name.

    Attributes:
        FIELDS: the optional fields that the particles must have.
    """

    FIELDS: ClassVar[tuple[str, ...]] = ("charge", "vertex")

    def compute_weights(self, p4: np.ndarray, charge: np.ndarray, vertex: np.ndarray) -> np.ndarray:
        """Return the factor on the momentum of each particle of one event."""
        raise NotImplementedError


class ChargedHadronSubtraction(Mitigation, frozen=True, tag="chs"):
    max_dz: NonNegative = kernels.MAX_DZ

    def compute_weights(self, p4: np.ndarray, charge: np.ndarray, vertex: np.ndarray) -> np.ndarray:
        return ~kernels.compute_pileup_probability(p4, charge, vertex, self.max_dz)


class SoftKiller(Mitigation, frozen=True, tag="soft_killer"):
    FIELDS: ClassVar[tuple[str, ...]] = ()

    grid_size: float = kernels.GRID_SIZE
    max_rapidity: float = kernels.MAX_RAPIDITY
    scale: NonNegative = 1.0

    def __post_init__(self) -> None:
        kernels.build_grid(self.grid_size, self.max_rapidity)

    def compute_weights(self, p4: np.ndarray, charge: np.ndarray, vertex: np.ndarray) -> np.ndarray:
        grid = kernels.build_grid(self.grid_size, self.max_rapidity)
        return kernels.compute_soft_killer_survival(p4, grid, self.scale)


class Puppi(Mitigation, frozen=True, tag="puppi"):
    radius: Annotated[float, msgspec.Meta(gt=0, le=1)] = kernels.CONE_RADIUS
    neutral_pt_min: NonNegative | None = None
    weight_min: Annotated[float, msgspec.Meta(ge=0, lt=1)] = kernels.MIN_WEIGHT
    tracker_eta: NonNegative = kernels.TRACKER_ETA
    max_dz: NonNegative = kernels.MAX_DZ

    def compute_weights(self, p4: np.ndarray, charge: np.ndarray, vertex: np.ndarray) -> np.ndarray:
        is_pileup_track = kernels.compute_pileup_probability(p4, charge, vertex, self.max_dz)
        options = kernels.PuppiOptions(
            self.radius, self.neutral_pt_min, self.weight_min, self.tracker_eta
        )
        return kernels.compute_puppi_weights(p4, charge, is_pileup_track, options)


_METHODS = {x.__struct_config__.tag: x for x in (ChargedHadronSubtraction, SoftKiller, Puppi)}


def parse_mitigation(requests: str | Sequence[str] | None) -> tuple[Mitigation, ...]:
    """Parse the steps of a mitigation, such as "chs" and "soft_killer:grid_size=0.5"."""
    steps: list[Mitigation] = []
    for request in [requests] if isinstance(requests, str) else requests or ():
        name, _, text = request.partition(":")
        check_choice("`mitigation`", name, ["none", *_METHODS])
        if name == "none":
            continue
        entries = (entry.partition("=") for entry in text.split(",") if entry)
        options = {key.strip().replace("-", "_"): value.strip() for key, _, value in entries}
        for key in options:
            check_choice(f"option of {name}", key, _METHODS[name].__struct_fields__)
        try:
            steps.append(msgspec.convert(options, _METHODS[name], strict=False))
        except msgspec.ValidationError as error:
            message = str(error).replace("`$.", "").replace("`", "")
            raise InputError(f"invalid `mitigation` {request!r}: {message}") from error
    if any(isinstance(step, Puppi) for step in steps[1:]):
        raise InputError(
            "puppi must be the first `mitigation`: it measures the pile-up that another would "
            "have removed, and includes chs"
        )
    return tuple(steps)


def mitigate_pileup(particles: Particles, steps: Sequence[Mitigation]) -> Particles:
    """Apply `steps` in order to each event. Scale the momenta, and omit those of weight 0."""
    for step in steps:
        p4 = particles.p4.astype(float, copy=False)
        vertex = _get_vertices(particles) if step.FIELDS else np.zeros((len(p4), 3))
        weights = np.zeros(len(particles))
        starts = np.flatnonzero(np.diff(particles.event, prepend=-1))
        for start, stop in pairwise([*starts, len(particles)]):
            rows = slice(start, stop)
            weights[rows] = step.compute_weights(p4[rows], particles.charge[rows], vertex[rows])
        particles = replace(particles, p4=p4 * weights[:, None])[weights != 0]
    return particles


def _get_vertices(particles: Particles) -> np.ndarray:
    """Return the tracks' vertices, or else the perigees that their impact parameters describe."""
    if particles.vertex is not None:
        return particles.vertex
    if not particles.extras.keys() >= set(ImpactParameters._fields):
        raise InputError(
            "has neither vertices nor impact parameters, which chs and puppi require; the "
            "`mitigation` soft_killer needs only momenta"
        )
    impact_parameters = ImpactParameters(*(particles.extras[x] for x in ImpactParameters._fields))
    return impact_parameters.get_perigee(kinematics.phi(particles.p4))
