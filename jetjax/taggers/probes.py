"""Identifying a tagger by its outputs on a few probe jets.

Comparing these outputs within a tolerance detects changed code and corrupt weights. Unlike a hash
of the executable, they are stable across devices and releases.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jetjax._kernels.blocks import TYPICAL_PADDED_LENGTH
from jetjax._runtime.batching import compute, infer_output_shapes
from jetjax._runtime.progress import log
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.taggers.trained import TrainedTagger

# For each probed component, such as "features", one row of values per jet or optimizer step.
ReferenceOutputs = dict[str, list[list[float]]]

_PROBE_JET_COUNT = 32
# Relative to each column's RMS. One-pass axes differ between machines by a third of it.
_TOLERANCE = 3e-3
_MAX_SMALL_VALUES_PER_JET = 1024  # larger features take far more memory than the jets


class FeatureLayout(NamedTuple):
    """The shapes of a feature function's results.

    Attributes:
        shapes: the shape and dtype of each leaf.
        are_fixed: whether each leaf's shape is independent of the padded length.
    """

    shapes: list[jax.ShapeDtypeStruct]
    are_fixed: list[bool]

    @classmethod
    def from_features(cls, features: Callable[[Jets], Any], sample: Sample) -> FeatureLayout:
        """Infer the layout by tracing `features` at two padded lengths."""
        short, long = (
            jax.tree.leaves(infer_output_shapes(features, sample, 16, n)) for n in (64, 128)
        )
        return cls(short, [a.shape == b.shape for a, b in zip(short, long, strict=True)])

    @property
    def values_per_jet(self) -> float:
        """The number of values per jet; infinite if it depends on the padded length."""
        return sum(prod(x.shape[1:]) for x in self.shapes) if all(self.are_fixed) else np.inf

    @property
    def is_small(self) -> bool:
        """Whether the features are small enough to store for every jet."""
        return self.values_per_jet <= _MAX_SMALL_VALUES_PER_JET


def select_probe_rows(sample: Sample) -> np.ndarray:
    """Return the rows of a few jets that span the typical constituent counts."""
    rows_by_size = np.argsort(sample.sizes, kind="stable")
    typical_rows = rows_by_size[: max((sample.sizes < TYPICAL_PADDED_LENGTH).sum(), 2)]
    count = min(_PROBE_JET_COUNT, len(typical_rows))
    return np.sort(typical_rows[np.linspace(0, len(typical_rows) - 1, count).astype(int)])


def flatten_to_rows(tree: Any) -> list[list[float]]:
    """Flatten a pytree to one list of finite floats per index of its leading axis."""
    columns = [np.asarray(x, np.float32).reshape(len(x), -1) for x in jax.tree.leaves(tree)]
    return np.nan_to_num(np.concatenate(columns, axis=1)).tolist()


def record_features(features: Callable[[Jets], Any], probe: Sample) -> ReferenceOutputs:
    """Record the features of the `probe` jets. Large ones are checked only through the scores."""
    if not FeatureLayout.from_features(features, probe).is_small:
        return {}
    return {"features": flatten_to_rows(compute(features, probe))}


def record_scores(tagger: TrainedTagger, probe: Sample) -> ReferenceOutputs:
    """Record the logits of the `probe` jets, and each jet's summed auxiliary outputs."""
    outputs = {"scores": flatten_to_rows(compute(tagger.logit, probe))}
    for per_constituent in sorted({x.is_per_constituent for x in tagger.auxiliary_targets}):
        values = compute(tagger.get_auxiliary_function(per_constituent), probe)
        if per_constituent:
            values = jax.tree.map(lambda x: np.nansum(x, axis=1), values)
        outputs[f"{'constituent' if per_constituent else 'jet'} outputs"] = flatten_to_rows(values)
    return outputs


def find_first_mismatch(actual: ReferenceOutputs, expected: ReferenceOutputs) -> str | None:
    """Return the first key of both `actual` and `expected` whose values differ, or None."""
    for name in expected:
        if name in actual and not _are_rows_close(np.array(actual[name]), np.array(expected[name])):
            return name
    return None


def _are_rows_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape:
        return False
    rms = np.sqrt((expected**2).mean(axis=0))
    tolerance = _TOLERANCE * rms + np.where(rms < 1e-5, 1e-6, 0)
    mismatch_count = (abs(actual - expected) > tolerance).any(axis=1).sum()
    # Rounding may swap two merges of a clustering, but in at most one of a full set of probe jets.
    max_mismatch_count = 1 if len(expected) > _PROBE_JET_COUNT // 2 else 0
    return mismatch_count <= max_mismatch_count


def verify_tagger(
    tagger: TrainedTagger, probe: Sample, expected: ReferenceOutputs
) -> TrainedTagger:
    """Check that `tagger` reproduces the `expected` outputs that a run stored for its `probe` jets.

    Returns:
        The tagger to score with. It is `tagger`, unless the run was trained on features that were
        applied twice.

    Raises:
        InputError: if the features or the scores differ.
    """
    # The features come first, because the net may not even accept changed features.
    mismatch = find_first_mismatch(record_features(tagger.features, probe), expected)
    mismatch = mismatch or find_first_mismatch(record_scores(tagger, probe), expected)
    if not mismatch:
        return tagger
    if mismatch == "scores" and (migrated := _migrate_repeated_features(tagger, probe, expected)):
        return migrated
    raise InputError(
        f"was trained with other code: this tagger gives other {mismatch} for the stored probe "
        "jets; use the original code, or train again"
    )


def _migrate_repeated_features(
    tagger: TrainedTagger, probe: Sample, expected: ReferenceOutputs
) -> TrainedTagger | None:
    """Return the tagger as it was trained, if `expected` was scored with its features repeated.

    jetjax 0.2.0 applied features that return `Jets` twice when scoring. Training applied them
    once, unless they were small enough to be precomputed.
    """
    if not isinstance(infer_output_shapes(tagger.features, probe, 16, 64), Jets):
        return None
    model = nnx.clone(tagger.model)
    model.repeats_features = True
    repeating_tagger = TrainedTagger(model, tagger.domain, tagger.task)
    if find_first_mismatch(record_scores(repeating_tagger, probe), expected):
        return None
    if FeatureLayout.from_features(tagger.features, probe).is_small and not isinstance(
        tagger.features, nnx.Module
    ):
        return repeating_tagger
    log.warning(
        "This run's stored test scores, metrics and working points were computed with its features "
        "applied twice. New scores are correct; evaluate it on data, and calibrate it again."
    )
    return tagger
