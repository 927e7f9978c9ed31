"""Checking a sample for declared inputs that are missing, not finite or of unknown categories."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jetjax._compile import cached_jit
from jetjax._runtime.batching import compute
from jetjax._runtime.progress import log
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.errors import prefix_errors
from jetjax.features.named_columns import get_entries
from jetjax.taggers.declared_inputs import DeclaredInputs, find_non_finite

_MAX_CHECKED_JETS = 500


@dataclass(frozen=True, eq=False)
class DeclaredFeatures:
    """A feature function with its argument `declared`, by which a sample can be checked."""

    function: Callable[..., dict]
    declared: DeclaredInputs

    def __call__(self, jets: Jets) -> dict:
        return self.function(jets, declared=self.declared)

    def check_compute_input(self, sample: Sample) -> None:
        """Warn of unknown categories in a subset, for `compute`, which has no `extrapolated`."""
        if any(x.kind == "category" for x in self.declared.inputs):
            subset = sample[:: len(sample) // _MAX_CHECKED_JETS + 1]
            _, is_unknown = compute(partial(_flag_jets, declared=self.declared), subset)
            for index in np.flatnonzero(is_unknown.any(axis=0)):
                log.warning("Extrapolating: values outside %s", self.declared.inputs[index])


def bind_inputs(
    function: Callable[..., dict], declared: DeclaredInputs, **options: Any
) -> Callable[[Jets], dict]:
    """Return the feature function `function(jets, declared=declared, **options)`."""
    if declared.inputs:
        return DeclaredFeatures(partial(function, **options), declared)
    return partial(function, declared=declared, **options)


def validate_inputs(features: Any, sample: Sample) -> np.ndarray:
    """Raise `InputError` if a declared input of `features` is missing or not finite in `sample`.

    Returns:
        Whether each jet has a category that the training jets lacked.
    """
    if not isinstance(features, DeclaredFeatures):
        return np.zeros(len(sample), bool)
    inputs = features.declared.inputs
    with prefix_errors(sample.name):
        is_non_finite, is_unknown = compute(partial(_flag_jets, declared=features.declared), sample)
        if is_non_finite.any():
            row, index = np.argwhere(is_non_finite)[0]
            raise inputs[index].create_non_finite_error(f"jet {row}: ")
    for declared, count in zip(inputs, is_unknown.sum(axis=0), strict=True):
        if count:
            message = "%d of %d jets have a category of %s that the training jets lacked"
            log.warning(message, count, len(sample), declared.expression.text)
    return is_unknown.any(axis=1)


@cached_jit("declared")
def _flag_jets(jets: Jets, declared: DeclaredInputs) -> tuple[Array, Array]:
    """Return whether each input of each jet is not finite, and has an unknown category."""
    jets = jets.cleaned()
    is_non_finite, is_unknown = [], []
    for x in declared.inputs:
        values, mask = x.evaluate(jets), get_entries(jets, x.collection).mask
        is_category = mask & (x.kind == "category")
        is_non_finite.append(find_non_finite(values))
        is_unknown.append((is_category & (x.encode(values, np.float32) == 0)).any(axis=1))
    return jnp.stack(is_non_finite, axis=1), jnp.stack(is_unknown, axis=1)
