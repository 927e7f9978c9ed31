"""Parsing the entries of `auxiliary_targets`, and fitting them to the training split."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from jetjax._runtime.progress import log
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.expressions import parse_expression
from jetjax.tasks.auxiliary import AuxiliaryTarget, read_target
from jetjax.tasks.regression import fit_standardization
from jetjax.tasks.task import Task

MAIN_OUTPUT = "logits"  # the key of the main task in a dict that a net returns

_MAX_INFERRED_CATEGORY_COUNT = 32
_MAX_CATEGORY_COUNT = 256
_MAX_CATEGORY = 2**24  # exact in float32, the type of a prediction
_MAX_FITTED_JETS = 200_000  # for a per-constituent target
_ENTRY = re.compile(
    r"(?:\s*(?P<name>\w+)\s*=(?!=))?(?P<expression>.*?)"
    r"(?::\s*(?P<kind>number|category)\s*)?(?::(?P<weight>[^:`\])]*))?",
    re.DOTALL,
)


def fit_auxiliary_targets(
    entries: str | Sequence[str],
    sample: Sample,
    task: Task,
    previous: Sequence[AuxiliaryTarget] = (),
) -> tuple[AuxiliaryTarget, ...]:
    """Return the target of each entry [NAME=]EXPRESSION[:number|:category][:WEIGHT].

    Args:
        sample: the training split.
        task: the main task.
        previous: the targets of the `init` run. A number keeps its standardization from there.
    """
    entries = [entries] if isinstance(entries, str) else entries
    if isinstance(entries, dict) or not all(isinstance(entry, str) for entry in entries):
        raise InputError(f"`auxiliary_targets` must be a list of strings, got {entries!r}")
    targets = [_fit_target(*_parse_entry(entry), sample, task) for entry in entries]
    for index, target in enumerate(targets):
        for old in (x for x in previous if can_share_head(x, target)):
            targets[index] = replace(target, centre=old.centre, scale=old.scale)
    columns = Counter(name for target in targets for name in target.column_names)
    columns.update(f"score_{name}" for name in task.classes if len(task.classes) > 2)
    if duplicates := [name for name, count in columns.items() if count > 1]:
        raise InputError(
            f"two outputs would be named {duplicates[0]}; in `auxiliary_targets`, rename a target "
            "as NAME=EXPRESSION"
        )
    return tuple(targets)


def can_share_head(first: AuxiliaryTarget, second: AuxiliaryTarget) -> bool:
    """Return whether a head that was trained for one target can initialize that of the other."""
    fields = "name", "is_per_constituent", "categories"
    return all(getattr(first, field) == getattr(second, field) for field in fields)


def _parse_entry(entry: str) -> tuple[AuxiliaryTarget, str | None]:
    """Return the unfitted target, and its kind if that is stated."""
    match = _ENTRY.fullmatch(entry)
    assert match, "every part but the expression is optional"
    prefix = f"the entry {entry!r} of `auxiliary_targets`"
    try:
        weight = 1.0 if match["weight"] is None else float(match["weight"])
    except ValueError:
        weight = math.nan
    if not 0 < weight < math.inf:
        raise InputError(
            f"{prefix} must be [NAME=]EXPRESSION[:number|:category][:WEIGHT], with a "
            "positive WEIGHT"
        )
    expression = parse_expression(match["expression"])
    if not expression.names:
        raise InputError(f"{prefix} reads no column")
    name = match["name"] or expression.text.strip("`")
    if not match["name"] and (name,) != expression.names:
        raise InputError(f"{prefix} needs a name for its outputs, as in NAME={expression.text}")
    if name == MAIN_OUTPUT:
        raise InputError(f"{prefix} has the reserved name {name}; rename it as NAME=EXPRESSION")
    return AuxiliaryTarget(name, expression.text, weight), match["kind"]


def _fit_target(
    target: AuxiliaryTarget, kind: str | None, sample: Sample, task: Task
) -> AuxiliaryTarget:
    expression, weights = parse_expression(target.expression), task.compute_loss_weights(sample)
    _, is_per_constituent = read_target(expression, sample[:1])
    if is_per_constituent:
        stride = -(-len(sample) // _MAX_FITTED_JETS)
        sample, weights = sample[::stride], weights[::stride]
    values, _ = read_target(expression, sample)
    is_present = values != "" if values.dtype.kind == "U" else np.isfinite(values)
    counts = sample.columns()["jet_nparticles"] if is_per_constituent else 1
    values_per_jet = weights.repeat(counts)[is_present].sum() / weights.sum()
    values = values[is_present]
    distinct = np.unique(values)
    prefix = f"{sample.name}: the auxiliary target {target.name}"
    if len(distinct) < 2 or not values_per_jet > 0:
        cause = f"is always {distinct[0]}" if len(distinct) == 1 else "is missing or has weight 0"
        raise InputError(f"{prefix} {cause} in the training split")
    target = replace(
        target, is_per_constituent=is_per_constituent, values_per_jet=_round(values_per_jet)
    )
    if categories := _find_categories(distinct, kind, prefix):
        target = replace(target, categories=categories)
    else:
        centre, scale = fit_standardization(values.astype(float))
        target = replace(target, centre=_round(centre), scale=_round(scale))
    log.info(
        "Auxiliary target %s: %s per %s; %.3g%% missing",
        target.name,
        f"one of {len(categories)} categories" if categories else "a number",
        "constituent" if is_per_constituent else "jet",
        100 * (1 - is_present.mean()),
    )
    return target


def _round(value: float) -> float:
    """Round to float32, so that a run resumes on a machine that sums in another order."""
    return float(np.float32(value))


def _find_categories(distinct: np.ndarray, kind: str | None, prefix: str) -> tuple[int | str, ...]:
    """Return the sorted `distinct` values if they are categories, or nothing for a number."""
    is_text = distinct.dtype.kind == "U"
    if is_text and kind == "number":
        raise InputError(f"{prefix} holds text, so it cannot be a number")
    numbers = np.zeros(1) if is_text else distinct.astype(float)
    is_discrete = bool(((numbers % 1 == 0) & (abs(numbers) <= _MAX_CATEGORY)).all())
    has_few_values = is_discrete and len(distinct) <= _MAX_INFERRED_CATEGORY_COUNT
    if kind == "number" or not (kind or is_text or has_few_values):
        return ()
    if not is_discrete or len(distinct) > _MAX_CATEGORY_COUNT:
        raise InputError(
            f"{prefix} has {len(distinct)} values, from {distinct[0]} to {distinct[-1]}, but "
            f"categories must be at most {_MAX_CATEGORY_COUNT} strings or integers up to 2^24"
        )
    return tuple(map(str if is_text else int, distinct))
