"""Verification of an imported tagger against the scores that weaver computed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from jetjax import kinematics
from jetjax._runtime.batching import compute
from jetjax.data.columns import format_names
from jetjax.data.jets import Jets
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.io.formats import detect_format, wrap_decode_errors
from jetjax.io.tables import npz
from jetjax.io.tables.table_columns import Table
from jetjax.pretrained.weaver_config import WeaverConfig
from jetjax.taggers.input_checks import validate_inputs
from jetjax.taggers.trained import TrainedTagger

TOLERANCE = 1e-3
_MIN_JET_COUNT = 10
_MAX_JET_COUNT = 1000
_TIE_DISTANCE = 1e-5  # in eta and phi


def read_scores(path: Path, config: WeaverConfig, column: str | None) -> np.ndarray:
    """Return weaver's probabilities: (jets, classes), or (jets,) from a `column` of the signal."""
    with wrap_decode_errors("weaver's scores"), _open_table(path) as table:
        names = [f"score_{label}" for label in config.labels]
        if column or "scores" in table.shapes:
            names = [column or "scores"]
        if not set(names) <= table.shapes.keys():
            raise InputError(
                f"lacks the columns {format_names(names)}; set `score_column` to one of "
                f"{format_names(table.shapes)}"
            )
        chunks = list(table.iterate_chunks(names))
        columns = [np.concatenate([np.asarray(x[name], float) for x in chunks]) for name in names]
    return np.stack(columns, axis=1) if len(columns) > 1 else columns[0]


@contextmanager
def _open_table(path: Path) -> Iterator[Table]:
    from jetjax.io.tables import parquet, root  # slow to import

    match detect_format(path):
        case "root":
            with root.open_tree(path) as tree:
                yield root.RootTable(tree)
        case "parquet" | "npz" as format_name:
            with (parquet if format_name == "parquet" else npz).open_table(path) as table:
                yield table
        case _:
            raise InputError("is not a ROOT, Parquet or npz file")


def measure_differences(
    tagger: TrainedTagger, sample: Sample, scores: np.ndarray, config: WeaverConfig, skip_ties: bool
) -> np.ndarray:
    """Return each compared jet's largest difference from `scores`, as `read_scores` gives them.

    With `skip_ties`, jets that have two constituents in one direction are not compared, because
    weaver's choice of their neighbors depends on the order of the constituents.
    """
    class_count = len(config.classes)
    shapes = [(len(sample), class_count), *[(len(sample),)] * (class_count == 2)]
    if scores.shape not in shapes:
        raise InputError(
            f"has scores of shape {scores.shape}, but there are {len(sample)} jets and "
            f"{class_count} classes"
        )
    sample, scores = sample[:_MAX_JET_COUNT], scores[:_MAX_JET_COUNT]
    if scores.ndim == 2 and class_count == 2:
        scores = scores[:, config.classes.index(tagger.classes[1])]
    validate_inputs(tagger.features, sample)
    differences = abs(compute(tagger, sample) - scores).reshape(len(sample), -1).max(axis=1)
    if skip_ties:
        differences = differences[~compute(_has_tied_directions, sample)]
    if len(differences) < _MIN_JET_COUNT:
        raise InputError(
            f"has {len(differences)} jets that can be compared, but {_MIN_JET_COUNT} are required"
        )
    return differences


def _has_tied_directions(jets: Jets) -> kinematics.AnyArray:
    eta, phi = kinematics.eta(jets.p4), kinematics.phi(jets.p4)
    squared = kinematics.delta_r_squared(eta[..., None], phi[..., None], eta[:, None], phi[:, None])
    is_close = (squared < _TIE_DISTANCE**2) & jets.mask[..., None] & jets.mask[:, None]
    return is_close.sum(axis=(1, 2)) > jets.mask.sum(axis=1)
