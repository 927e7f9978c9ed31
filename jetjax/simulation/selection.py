"""The jet definition and the cuts that select jets from an event."""

from typing import Annotated, Any

import msgspec
import numpy as np

from jetjax.errors import InputError

Positive = Annotated[float, msgspec.Meta(gt=0)]


class Selection(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """An anti-kT jet definition, and the cuts on its jets.

    Attributes:
        radius: the anti-kT radius.
        pt_min, pt_max: the range of the jet's pT, in GeV.
        eta_max: the maximum |pseudorapidity| of the jet.
        match: select only jets near a truth particle with one of these signed PDG ids.
        veto: reject jets near a truth particle with one of these signed PDG ids.
        match_radius: the maximum distance in (rapidity, azimuth) for `match` and `veto`;
            `radius` / 2 by default.
        whole_decay: select only jets that contain the matched particle's decay: each of its
            quarks, gluons, photons and charged leptons lies within `radius`. Only for `generate`.
        leading: the maximum number of jets per event; the hardest that pass the other cuts.
    """

    radius: Annotated[float, msgspec.Meta(gt=0, le=10)]
    pt_min: Annotated[float, msgspec.Meta(ge=0)]
    pt_max: Positive | None = None
    eta_max: Positive | None = None
    match: tuple[int, ...] = ()
    veto: tuple[int, ...] = ()
    match_radius: Positive | None = None
    leading: Annotated[int, msgspec.Meta(ge=1)] | None = None
    whole_decay: bool = False

    def __post_init__(self) -> None:
        if self.pt_max is not None and self.pt_max <= self.pt_min:
            raise ValueError(f"`pt_max` ({self.pt_max}) must be above `pt_min` ({self.pt_min})")
        if self.whole_decay and not self.match:
            raise ValueError("`whole_decay` requires `match`, which names the decaying particle")

    def changed(self, **cuts: Any) -> Selection:
        """Return a copy with some fields replaced.

        Args:
            cuts: new values by field name. A value of None leaves its field unchanged.

        Returns:
            The new, validated `Selection`.
        """
        overrides = {name: np.asarray(x).tolist() for name, x in cuts.items() if x is not None}
        for name in overrides.keys() & {"match", "veto"}:
            overrides[name] = np.ravel(overrides[name]).tolist()
        try:
            return msgspec.convert(msgspec.to_builtins(self) | overrides, Selection)
        except msgspec.ValidationError as error:
            raise InputError(f"invalid cut: {error}") from error


DEFAULT_SELECTION = Selection(radius=0.8, pt_min=20.0)
