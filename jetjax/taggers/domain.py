"""A tagger's domain of validity: the radius, pT range and detectors of its training jets."""

from typing import Self

import msgspec
import numpy as np

from jetjax._runtime.progress import log
from jetjax.data.sample import Sample
from jetjax.errors import InputError

_TAIL_FRACTION = 0.001  # each tail of the pT spectrum has too few jets to learn from
_PT_MARGIN = 1.02
_MAX_CHECKED_JETS = 500


class Domain(msgspec.Struct, frozen=True):
    """The properties of a tagger's training jets. Unknown properties are not checked.

    Attributes:
        radius: the jet radius.
        pt: the minimum and maximum jet pT, in GeV.
        detectors: the names of the detector simulations.
    """

    radius: float | None = None
    pt: tuple[float, float] | None = None
    detectors: tuple[str, ...] = ()

    @classmethod
    def from_sample(cls, sample: Sample) -> Self:
        """Return the domain that the jets of `sample` cover."""
        return cls(sample.radius, estimate_pt_range(sample.columns()["jet_pt"]), sample.detectors)

    def __str__(self) -> str:
        parts = []
        if self.radius:
            parts.append(f"radius {self.radius}")
        if self.pt:
            parts.append(f"pT {self.pt[0]:.0f} to {self.pt[1]:.0f} GeV")
        if self.detectors:
            parts.append(f"detector {' + '.join(self.detectors)}")
        return ", ".join(parts) or "any jets"

    def is_outside_pt_range(self, pt: np.ndarray) -> np.ndarray:
        """Return whether each `pt`, in GeV, is outside the domain's range."""
        min_pt, max_pt = self.pt or (0, np.inf)
        return (pt < min_pt) | (pt > max_pt)

    def validate_sample(self, sample: Sample, extrapolate: bool) -> None:
        """Reject a different radius and, unless `extrapolate`, a different detector or pT range."""
        self._check_radius(sample)
        pt = sample.columns()["jet_pt"]
        mismatch = self._describe_mismatch(sample, pt)
        if mismatch and not extrapolate:
            raise InputError(
                f"{sample.name}: {mismatch}; pass `extrapolate=True` to use them anyway"
            )
        if outside_count := self.is_outside_pt_range(pt).sum():
            log.warning("%d of %d jets lie outside the run's pT range", outside_count, len(sample))

    def check_compute_input(self, sample: Sample) -> None:
        """Reject a different radius, and warn of other mismatches in a subset of `sample`.

        This is for `compute`, which has no `extrapolated` column.
        """
        self._check_radius(sample)
        if not self.pt:
            return
        subset = sample[:: len(sample) // _MAX_CHECKED_JETS + 1]
        if mismatch := self._describe_mismatch(subset, subset.columns()["jet_pt"]):
            log.warning("Extrapolating: %s", mismatch)

    def _check_radius(self, sample: Sample) -> None:
        if sample.radius and self.radius and sample.radius != self.radius:
            raise InputError(
                f"{sample.name}: the jets have radius {sample.radius}, but the run was trained "
                f"with radius {self.radius}"
            )

    def _describe_mismatch(self, sample: Sample, pt: np.ndarray) -> str | None:
        if self.pt and 2 * self.is_outside_pt_range(pt).sum() > len(pt):
            return (
                f"over half of the jets lie outside the run's pT range of {self.pt[0]:.0f} to "
                f"{self.pt[1]:.0f} GeV (their median pT is {np.median(pt):.4g} GeV)"
            )
        unknown_detectors = set(sample.detectors) - set(self.detectors)
        if self.detectors and unknown_detectors:
            return (
                f"the jets have detector {min(unknown_detectors)}, but the run was trained with "
                f"detector {' and '.join(self.detectors)}"
            )
        return None


def estimate_pt_range(pt: np.ndarray) -> tuple[float, float] | None:
    """Return the range of the positive `pt`, without its tails and widened by a margin."""
    pt = pt[pt > 0]
    if not len(pt):
        return None
    min_pt = np.quantile(pt, _TAIL_FRACTION, method="lower")
    max_pt = np.quantile(pt, 1 - _TAIL_FRACTION, method="higher")
    return float(min_pt) / _PT_MARGIN, float(max_pt) * _PT_MARGIN
