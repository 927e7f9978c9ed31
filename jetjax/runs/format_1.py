"""Migration of runs in format 1. No other module knows how that format differs."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from jetjax.data.columns import Columns
from jetjax.errors import InputError
from jetjax.runs.record import Record
from jetjax.taggers.domain import Domain, estimate_pt_range
from jetjax.taggers.probes import ReferenceOutputs, flatten_to_rows

# By tagger, the options that reproduce the features of format 1.
_IMPLIED_OPTIONS = {
    "pfn": {"jet_pt": True},
    "efn": {"jet_pt": True},
    "transformer": {"jet_pt": True},
    "tjet": {"rounded": True},
}
_MAX_WEIGHT_MAGNITUDE = 1e12


def migrate_record(fields: dict[str, Any]) -> dict[str, Any]:
    """Add the implied options, and drop `code`, a hash of HLO that no other release reproduces."""
    options = _IMPLIED_OPTIONS.get(fields.get("tagger") or "", {})
    return fields | {"options": fields.get("options", {}) | options, "code": {}}


def mask_unrecorded_fields(requested: Record, stored: Record) -> Record:
    """Return `requested`, with the fields that format 1 does not record copied from `stored`."""
    unrecorded = {name: getattr(stored, name) for name in ("format_version", "columns", "code")}
    task = stored.task if requested.task.match_previous_task(stored.task) else requested.task
    return msgspec.structs.replace(requested, **unrecorded, task=task)


def infer_domain(record: Record, test_scores: Columns | None) -> Domain:
    """Return the domain of validity from the test jets, which have the training pT spectrum."""
    return Domain(record.radius, estimate_pt_range(test_scores["jet_pt"]) if test_scores else None)


def get_reference_outputs(test_scores: Columns, rows: np.ndarray) -> ReferenceOutputs:
    """Return the logits of the test jets at `rows`, which stand in for the missing probe jets."""
    return {"scores": flatten_to_rows(test_scores["logit"][rows])}


def rename_numbered_arrays(
    arrays: dict[str, np.ndarray], names: list[str]
) -> dict[str, np.ndarray]:
    """Key a training checkpoint by `names`, if its keys are leaf indices as in format 1."""
    if arrays.keys() != set(map(str, range(len(names)))):
        return arrays
    return {name: arrays[str(index)] for index, name in enumerate(names)}


def check_magnitudes(arrays: dict[str, np.ndarray], path: Path) -> None:
    """Detect damage without checksums: corrupt bytes decompress to floats of any magnitude."""
    for name, values in arrays.items():
        if values.dtype.kind == "f" and not (abs(values) < _MAX_WEIGHT_MAGNITUDE).all():
            raise InputError(f"{path}: is damaged, as {name} holds {abs(values).max():g}")
