"""The settings in which compared runs differ, and statistics over runs that differ by seed."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from jetjax.data.hashing import compute_digest
from jetjax.runs.run import Run


def find_differing_settings(runs: Mapping[str, Run]) -> dict[str, dict[str, Any]]:
    """Return `{setting: {run name: value}}` for each setting that differs between the runs."""
    per_run = {name: _collect_settings(run) for name, run in runs.items()}
    keys = dict.fromkeys(key for settings in per_run.values() for key in settings)
    table = {key: {name: settings.get(key) for name, settings in per_run.items()} for key in keys}
    return {key: row for key, row in table.items() if len(set(map(repr, row.values()))) > 1}


def summarize_seed_groups(
    runs: Mapping[str, Run], metrics: Mapping[str, dict]
) -> dict[str, dict[str, Any]]:
    """Average the metrics over each group of runs that differ only by seed.

    Args:
        runs, metrics: each run and its metrics, by name.

    Returns:
        By the joined names of each group, the mean metrics, with standard deviations as errors.
    """
    groups: dict[str, dict[int, str]] = {}
    for name, run in runs.items():
        settings = _collect_settings(run)
        seed = settings.pop("seed", None)
        groups.setdefault(repr(settings), {}).setdefault(seed, name)
    return {
        ", ".join(group.values()): _average_metrics([metrics[name] for name in group.values()])
        for group in groups.values()
        if len(group) > 1
    }


def _average_metrics(per_run: list[dict]) -> dict[str, Any]:
    averages: dict[str, Any] = {}
    for key in per_run[0]:
        if f"{key}_error" in per_run[0]:
            values = [metrics[key] for metrics in per_run]
            averages[key] = np.mean(values)
            averages[f"{key}_error"] = np.std(values, ddof=1)
            limit_key = f"{key}_is_lower_limit"
            averages[limit_key] = any(metrics.get(limit_key) for metrics in per_run)
    return averages


def _collect_settings(run: Run) -> dict[str, Any]:
    record = run.record
    training = msgspec.structs.asdict(record.training) if record.training else {}
    # A net's initial outputs depend on the seed, so its parameter count identifies it instead.
    code = {name: x for name, x in record.code.items() if name not in ("model", "net")}
    code_digest = (
        compute_digest(msgspec.json.encode([code, run.provenance.parameters])) if code else None
    )
    targets = [f"{x.name}={x.expression}:{x.weight:g}" for x in record.auxiliary_targets]
    mistag_rates = [f"{point.mistag:g}" for point in getattr(run.task, "points", ())]
    return {
        "tagger": record.tagger or "custom",
        **record.options,
        **training,
        "auxiliary targets": ", ".join(targets) or None,
        "data": record.data,
        "init": record.init,
        "weights": record.weights,
        "working points": ", ".join(mistag_rates) or None,
        "flat in": ", ".join(getattr(run.task, "flat_in", ())) or None,
        "custom code": code_digest,
    }
