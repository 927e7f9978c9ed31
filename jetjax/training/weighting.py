"""Reweighting the classes of a training sample to one pT spectrum."""

from jetjax._runtime.progress import log
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.tasks import Task
from jetjax.tasks.spectra import compute_matched_weights, spectra_differ
from jetjax.training.splits import Splits

_MAX_MATCHED_DISTANCE = 0.3  # Kolmogorov-Smirnov; spectra that remain further apart do not overlap


def match_pt_spectra(
    task: Task, sample: Sample, splits: Splits, match_pt: bool | None
) -> Sample | None:
    """Return the reweighted sample if `match_pt`, or by default if the spectra differ."""
    if match_pt and not task.classes:
        raise InputError("`match_pt` requires classes, and a regression has none")
    if match_pt is False or not task.classes:
        return None
    pt, labels, train = sample.columns()["jet_pt"], sample.class_numbers, splits.train
    if not (match_pt or spectra_differ(pt[train], labels[train], sample.weights[train])):
        return None
    matched = sample.replace(weights=compute_matched_weights(pt, labels, sample.weights, train))
    try:
        if spectra_differ(pt[train], labels[train], matched.weights[train], _MAX_MATCHED_DISTANCE):
            raise InputError(f"{sample.name}: the classes' pT spectra hardly overlap")
        for name, rows in splits._asdict().items():
            if match_pt or name != "test":
                description = f"the {name} jets, where the pT spectra overlap,"
                task.validate_sample(matched[rows], description, rows)
    except InputError as error:
        raise InputError(f"{error}; `match_pt=False` trains without reweighting") from error
    log.info("Reweighting the classes to one pT spectrum")
    if unmatched_count := ((matched.weights == 0) & (sample.weights != 0)).sum():
        message = "%d jets lie at a pT where another class has none, and get weight 0"
        log.warning(message, unmatched_count)
    return matched
