"""Working points of a trained tagger, whose mistag rates may be flat in jet mass or pT."""

from functools import partial
from itertools import pairwise
from typing import Any, Self

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jaxtyping import Array, Float

from jetjax.data.columns import Columns
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.kinematics import safe_divide
from jetjax.tasks.binary import BinaryClassification
from jetjax.tasks.multiclass import MulticlassClassification
from jetjax.tasks.quantile_splines import QuantileData, Spline, fit_quantile
from jetjax.tasks.spectators import COMPUTED_SPECTATORS, add_spectators
from jetjax.tasks.task import Task

_MIN_SPLINE_GAP = 0.01  # between adjacent working points, relative to the gap between their cuts


class WorkingPoint(msgspec.Struct, frozen=True):
    """A threshold on the logit.

    Attributes:
        mistag: the fraction of the background's weight that passes.
        cut: a jet passes if its calibrated logit is above this value.
        splines: their sum is the uncalibrated logit that is mapped to `cut`.
    """

    mistag: float
    cut: float
    splines: tuple[Spline, ...] = ()

    @property
    def name(self) -> str:
        """The name of the output column."""
        return f"pass_{np.format_float_positional(self.mistag)}"


class CalibratedClassification(BinaryClassification, frozen=True, tag="calibrated"):
    """One class of the task `trained` against its background, with working points.

    Attributes:
        points: the working points, from the loosest to the tightest.
        flat_in: the columns in which each mistag rate is flat.
        stored: those of `flat_in` that are read from `per_jet`, not computed from the momenta.
    """

    trained: BinaryClassification | MulticlassClassification = BinaryClassification()
    points: tuple[WorkingPoint, ...] = ()
    flat_in: tuple[str, ...] = ()
    stored: tuple[str, ...] = ()

    @property
    def training_task(self) -> Task:
        return self.trained

    def logit(self, outputs: Any) -> Any:
        if isinstance(self.trained, BinaryClassification):
            return self.trained.logit(outputs)
        background, signal = map(self.trained.classes.index, self.classes)
        return outputs[:, signal] - outputs[:, background]

    def adjust_logits(self, logits: Array, jets: Jets) -> Array:
        return _adjust_logits(self, logits, jets) if self.flat_in else logits

    def calibrate_logits(self, logits: Array, variables: Float[Array, "jets columns"]) -> Array:
        """Apply the increasing, piecewise linear map from each working point's spline to its cut.

        Args:
            logits: the uncalibrated logits, shape (jet_count,).
            variables: the `flat_in` columns, shape (jet_count, column_count).
        """
        lower = sum(spline(variables) for spline in self.points[0].splines)
        calibrated = self.points[0].cut + jnp.minimum(logits - lower, 0)
        for loose, tight in pairwise(self.points):
            cut_gap = tight.cut - loose.cut
            upper = sum(spline(variables) for spline in tight.splines)
            upper = jnp.maximum(upper, lower + _MIN_SPLINE_GAP * cut_gap)
            calibrated += cut_gap * jnp.clip(safe_divide(logits - lower, upper - lower), 0, 1)
            lower = upper
        return calibrated + jnp.maximum(logits - lower, 0)

    def fit_splines(self, background: QuantileData) -> Self:
        """Return a copy with the splines that make each mistag rate flat on `background`."""
        points = tuple(
            WorkingPoint(point.mistag, point.cut, fit_quantile(background, point.mistag))
            for point in self.points
        )
        return msgspec.structs.replace(self, points=points)

    def is_outside_range(self, variables: np.ndarray) -> np.ndarray:
        """Return whether each jet is outside the range in which the working points are flat.

        The splines are constant beyond their outer edges, so the mistag rate is uncontrolled there.

        Args:
            variables: the `flat_in` columns, shape (jet_count, column_count).
        """
        variables = variables.astype(np.float32)  # the precision of the edges
        is_outside = np.zeros(len(variables), bool)
        for spline in self.points[0].splines:
            for axis, edges in zip(spline.axes, spline.edges, strict=True):
                is_outside |= (variables[:, axis] < edges[0]) | (variables[:, axis] > edges[-1])
        return is_outside

    def find_extrapolated(self, sample: Sample) -> np.ndarray:
        if not self.flat_in:
            return super().find_extrapolated(sample)
        # As in `adjust_logits`, a column of the sample replaces a computed one only if `stored`.
        stored = {name: sample.per_jet[name] for name in self.stored}
        columns = add_spectators(sample.replace(per_jet=stored), self.flat_in).columns()
        return self.is_outside_range(np.transpose([columns[name] for name in self.flat_in]))

    def apply_working_points(self, logits: Any) -> dict[str, Any]:
        return {point.name: logits > point.cut for point in self.points}

    def columns(self, logits: np.ndarray) -> Columns:
        return super().columns(logits) | self.apply_working_points(logits)

    def of_class(self, name: str) -> Task:
        if name != self.classes[1]:
            raise InputError(f"this run is calibrated for {self.classes[1]}, not for {name}")
        return self


@partial(jax.jit, static_argnums=0)
def _adjust_logits(task: CalibratedClassification, logits: Array, jets: Jets) -> Array:
    values = (
        jets.per_jet[x] if x in task.stored else COMPUTED_SPECTATORS[x](jets) for x in task.flat_in
    )
    return task.calibrate_logits(
        logits, jnp.stack([jnp.asarray(x, logits.dtype) for x in values], axis=1)
    )
