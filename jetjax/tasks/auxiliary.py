"""An auxiliary target: a number or category that a tagger learns beside its main task."""

import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import msgspec
import numpy as np
from jax import Array, lax

from jetjax.data.columns import RESERVED_COLUMNS, format_names
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.errors import InputError, prefix_errors
from jetjax.expressions import Expression, parse_expression
from jetjax.features.named_columns import find_readers, list_field_columns
from jetjax.kinematics import AnyArray, namespace
from jetjax.tasks.binary import BinaryClassification
from jetjax.tasks.multiclass import MulticlassClassification
from jetjax.tasks.regression import Regression
from jetjax.tasks.task import Task

_MAX_SLICE_VALUES = 2**21  # per padded column


class MissingColumnError(InputError):
    """The jets lack a column that a target reads."""


class AuxiliaryTarget(msgspec.Struct, frozen=True):
    """One entry of `auxiliary_targets`, fitted to the training split. A run stores it.

    Attributes:
        name: the suffix of its output columns.
        expression: computes its true values. NaN, infinity and empty text are missing values.
        weight: the coefficient of its loss.
        is_per_constituent: whether it has one value per constituent, or else one per jet.
        categories: in increasing order; empty for a number.
        centre, scale: the standardization of a number, as in `Regression`.
        values_per_jet: the mean count of values that are not missing, which divides the loss.
        head_inputs: the widths of the jet's and the particles' representations that its head
            takes; empty if the net returns this output itself.
    """

    name: str
    expression: str
    weight: float = 1.0
    is_per_constituent: bool = False
    categories: tuple[int | str, ...] = ()
    centre: float = 0.0
    scale: float = 1.0
    values_per_jet: float = 1.0
    head_inputs: tuple[int, ...] = ()

    @property
    def task(self) -> Task:
        """The task that defines the loss and the metrics of one value."""
        classes = tuple(map(str, self.categories))
        if not classes:
            return Regression(target=self.name, centre=self.centre, scale=self.scale)
        if len(classes) == 2:
            return BinaryClassification(classes)
        return MulticlassClassification(classes, classes[0])

    @property
    def column_names(self) -> list[str]:
        """The names of the output columns."""
        scores = [f"score_{self.name}_{category}" for category in self.categories]
        return [
            f"prediction_{self.name}",
            *([f"score_{self.name}"] if len(scores) == 2 else scores),
        ]

    def encode_values(self, values: AnyArray) -> AnyArray:
        """Return standardized numbers or category indices, as float32 with NaN where missing."""
        xp = namespace(values)
        if not self.categories:
            encoded = ((values * 1.0 - self.centre) / self.scale).astype(np.float32)
            return xp.where(xp.isfinite(encoded), encoded, np.float32("nan"))
        encoded = xp.full(values.shape, np.nan, np.float32)
        for index, category in enumerate(self.categories):
            encoded = xp.where(values == category, np.float32(index), encoded)
        return encoded

    def compute_labels(self, jets: Jets) -> AnyArray:
        """Return `encode_values` of a per-constituent target, with NaN in the padding."""
        labels = self.encode_values(evaluate_target(parse_expression(self.expression), jets))
        return namespace(labels, jets.mask).where(jets.mask, labels, np.float32("nan"))

    def read_values(self, sample: Sample) -> np.ndarray:
        """Return the true value of each jet, or of each entry of `sample.flat()`."""
        values, _ = read_target(parse_expression(self.expression), sample)
        if (values.dtype.kind == "U") != any(isinstance(x, str) for x in self.categories):
            raise InputError(
                f"{sample.name}: the auxiliary target {self.name} has dtype {values.dtype}, which "
                "does not match the training jets'"
            )
        return values

    def compute_losses(self, outputs: Array, labels: Array) -> Array:
        """Return the loss of each value of `labels`; 0 if the label or the output is NaN."""
        is_valid = ~jnp.isnan(
            labels + (outputs if outputs.ndim == labels.ndim else outputs[..., 0])
        )
        # Masking the operands keeps NaN out of the gradient.
        outputs = jnp.where(jnp.expand_dims(is_valid, range(labels.ndim, outputs.ndim)), outputs, 0)
        targets = jnp.where(is_valid, labels, 0).astype(np.int32 if self.categories else np.float32)
        losses = self.task.loss(lax.collapse(outputs, 0, labels.ndim), targets.ravel())
        return jnp.where(is_valid, losses.reshape(labels.shape), 0)

    def compute_columns(self, outputs: AnyArray) -> dict[str, Array]:
        """Convert the head's outputs to `column_names`. An output of NaN gives NaN."""
        if not self.categories:
            return {self.column_names[0]: self.task.logit(outputs)}
        scores = self.task.predict(outputs)
        is_text = isinstance(self.categories[0], str)
        values = np.array(range(len(self.categories)) if is_text else self.categories, np.float32)
        if len(values) == 2:
            prediction, columns = jnp.where(outputs > 0, values[1], values[0]), [scores]
        else:
            prediction = jnp.asarray(values)[outputs.argmax(axis=-1)]
            columns = [scores[..., index] for index in range(len(values))]
        prediction = jnp.where(jnp.isnan(columns[0]), columns[0], prediction)
        return dict(zip(self.column_names, [prediction, *columns], strict=True))


def read_jet_labels(targets: tuple[AuxiliaryTarget, ...], sample: Sample) -> dict[str, AnyArray]:
    """Return the labels of the per-jet `targets`. A training step computes those of the others."""
    per_jet = (target for target in targets if not target.is_per_constituent)
    return {target.name: target.encode_values(target.read_values(sample)) for target in per_jet}


def sum_auxiliary_losses(
    targets: tuple[AuxiliaryTarget, ...], outputs: Mapping[str, Array], labels: Mapping[str, Array]
) -> Any:
    """Return each jet's weighted sum of losses. A per-constituent output is already its loss."""
    return sum(
        x.weight
        / x.values_per_jet
        * (
            outputs[x.name]
            if x.is_per_constituent
            else x.compute_losses(outputs[x.name], labels[x.name])
        )
        for x in targets
    )


def evaluate_target(
    expression: Expression, jets: Jets, columns: Mapping[str, np.ndarray] | None = None
) -> AnyArray:
    """Evaluate `expression` to shape (jets,) or (jets, slots).

    A name is one of `columns` or of `find_readers`. Stored columns take precedence over computed.
    """
    values = {}
    for name in expression.names:
        if columns and name in columns:
            values[name] = columns[name]
        elif readers := find_readers(name, jets, None):
            stored = [x for key, x in readers.items() if not key.startswith("p4.")]
            values[name] = (stored or [*readers.values()])[-1]()
        else:
            names = [*jets.per_jet, *jets.extras, *list_field_columns(jets)]
            raise MissingColumnError(
                f"the auxiliary target {expression.text!r} reads {name}, which these jets lack; "
                f"they have {format_names(names)}"
            )

    def sum_constituents(x: AnyArray) -> AnyArray:
        return namespace(x, jets.mask).where(jets.mask, x.reshape(len(x), -1), 0).sum(axis=1)

    result = expression.evaluate(values, sum_constituents)
    if result.shape not in (jets.mask.shape, jets.mask.shape[:1]):
        raise InputError(
            f"the auxiliary target {expression.text!r} must have one value per jet or per "
            f"constituent, but has shape {result.shape} for jets of shape {jets.mask.shape}"
        )
    return result


def read_target(expression: Expression, sample: Sample) -> tuple[np.ndarray, bool]:
    """Return the value of each jet or of each constituent, and whether it is the latter."""

    def get_columns(part: Sample) -> dict[str, np.ndarray]:
        columns = part.columns()
        # `Sample` has renamed an input's own jet_mass, which takes precedence as for `target`.
        renamed = (x for x in RESERVED_COLUMNS if f"input_{x}" in columns and x.startswith("jet_"))
        return dict(columns) | {name: columns[f"input_{name}"] for name in renamed}

    columns = get_columns(sample)
    if columns.keys() >= set(expression.names) and not re.search(
        r"\b(sum|num)\s*\(", expression.text
    ):
        with prefix_errors(sample.name):
            return expression.evaluate(columns), False
    parts = []
    for part in sample.iterate_slices(max(1, _MAX_SLICE_VALUES // max(1, sample.slots))):
        jets = part.padded(part.sizes.max(initial=1))
        values = np.asarray(evaluate_target(expression, jets, get_columns(part)))
        parts.append(values[jets.mask] if values.ndim == 2 else values)
    return np.concatenate(parts), values.ndim == 2
