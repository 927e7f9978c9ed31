"""Assignment of jets to the training, validation and test splits."""

from itertools import combinations
from typing import NamedTuple

import jax
import numpy as np

from jetjax._runtime import hosts
from jetjax._runtime.progress import log
from jetjax.data.blocks import compute_hashes_sharded
from jetjax.data.columns import POOL_COLUMN
from jetjax.data.deduplication import JetIndex, merge_event_ids
from jetjax.data.hashing import splitmix64
from jetjax.data.sample import Sample
from jetjax.errors import InputError, check_minimum
from jetjax.settings import Settings
from jetjax.tasks.task import MIN_EFFECTIVE_SAMPLE_SIZE

# A small overlap of events between provided splits is removed, and a larger one is an error.
_MAX_OVERLAP_JETS = 4  # slicing a sample in two may divide one event in each class
_MAX_OVERLAP_FRACTION = 1e-3  # hashed ids of different events collide at up to a tenth of this

_EVENT_ID_HINT = "if these are different events, give them distinct event_id or run columns"


class Splits[Split = np.ndarray](NamedTuple):
    """The three splits of a sample. `split_sample` returns each as a `Sample`.

    Attributes:
        train: the jets to fit the weights to.
        validation: the jets to select the epoch and the settings with.
        test: the jets to report the performance on.
    """

    train: Split
    validation: Split
    test: Split


def split_sample(
    sample: Sample, val_fraction: float = 0.1, test_fraction: float = 0.2, seed: int = 0
) -> Splits[Sample]:
    """Split a sample by event, as `train` does. No event or duplicate jet is in two splits.

    Events that share pile-up collisions, by the column `pileup_pool`, count as one event.

    A hash of the event id and `seed` selects the split, so the fractions are approximate, and
    reordering the sample moves no jet. The constituents of a store remain on disk. Of two
    classes, the signal gets label 1.

    Args:
        sample: the jets, with or without labels.
        val_fraction, test_fraction: the fractions of events in the validation and test splits.
        seed: the `split_seed` of `train`.

    Returns:
        The samples `train`, `validation` and `test`, as a named tuple.
    """
    if not isinstance(sample, Sample):
        raise InputError(f"`sample` must be a Sample, not {type(sample).__name__}; use jetjax.load")
    if not (min(val_fraction, test_fraction) >= 0 and val_fraction + test_fraction < 1):
        raise InputError(
            f"`val_fraction={val_fraction}` and `test_fraction={test_fraction}` must be "
            "non-negative, and sum to under 1"
        )
    check_minimum("`seed`", seed, 0)
    if sample.classes.signal is not None and sample.classes.signal != sample.classes[1]:
        sample = sample.relabelled(sample.classes.order_signal_last(), np.array([1, 0]))
    _hash_on_all_hosts(sample)
    event_ids = merge_event_ids(
        sample.event_ids, sample.fingerprints, sample.signatures, sample.per_jet
    )
    indices = _split_rows(sample, event_ids, seed, val_fraction, test_fraction)
    return Splits(*(sample[rows] for rows in indices))


def split_by_event(
    event_ids: np.ndarray, seed: int, val_fraction: float, test_fraction: float
) -> Splits:
    """Split by a hash of the event id, so that the jets of an event share a split in every run."""
    uniform = splitmix64(splitmix64(event_ids) ^ splitmix64(np.array([seed]))) / 2.0**64
    interval = np.digitize(uniform, [test_fraction, test_fraction + val_fraction])
    return Splits(*(np.flatnonzero(interval == index) for index in (2, 1, 0)))


def _split_rows(
    sample: Sample, event_ids: np.ndarray, seed: int, val_fraction: float, test_fraction: float
) -> Splits:
    """Call `split_by_event`. If pile-up pools leave a split without a class, move pools to it."""
    splits = split_by_event(event_ids, seed, val_fraction, test_fraction)
    if POOL_COLUMN not in sample.per_jet:
        return splits
    rows, labels = splits._asdict(), sample.class_numbers
    for name, fraction in (("test", test_fraction), ("validation", val_fraction)):
        for label in np.unique(labels) if fraction else ():
            groups = np.unique(event_ids[rows["train"]][labels[rows["train"]] == label])
            for group in groups[1:]:  # the training split retains one
                if (labels[rows[name]] == label).sum() >= MIN_EFFECTIVE_SAMPLE_SIZE:
                    break
                is_moved = event_ids[rows["train"]] == group
                rows[name] = np.union1d(rows[name], rows["train"][is_moved])
                rows["train"] = rows["train"][~is_moved]
    return Splits(**rows)


def split_samples(
    data: Sample, validation: Sample | None, test: Sample | None, settings: Settings, seen: JetIndex
) -> tuple[Sample, Splits]:
    """Concatenate the samples, and split them so that no jet or event is in two splits.

    Args:
        data: the training jets, and the source of each split that is not provided.
        validation, test: the jets of those splits, or None to take a fraction of `data`.
        settings: the split seed and the fractions.
        seen: the training jets of the initial run, none of which may be a test jet.

    Returns:
        The concatenated sample, and its splits.
    """
    optional = {"validation": validation, "test": test}
    provided = {name: sample for name, sample in optional.items() if sample is not None}
    combined = Sample.concatenate([data, *provided.values()])
    _hash_on_all_hosts(combined)
    start = len(data)
    event_ids = merge_event_ids(
        data.event_ids, combined.fingerprints[:start], combined.signatures[:start], data.per_jet
    )
    rows = _split_rows(
        data,
        event_ids,
        settings.split_seed,
        settings.val_fraction if validation is None else 0,
        settings.test_fraction if test is None else 0,
    )._asdict()
    for name, sample in provided.items():
        rows[name] = np.arange(start, start + len(sample))
        start += len(sample)
    for name, held_out_name in combinations(rows, 2):
        if name in provided or held_out_name in provided:
            rows[name] = _remove_overlap(combined, rows, name, held_out_name)
    seen_rows = rows["test"][seen.contains_jets_or_events(combined[rows["test"]])]
    if len(seen_rows):
        if test is not None:
            raise InputError(
                f"{test.name}: the run in `init` was trained on {len(seen_rows)} of these "
                f"{len(test)} test jets, or on their events; {_EVENT_ID_HINT}"
            )
        moved_rows = rows["test"][np.isin(event_ids[rows["test"]], event_ids[seen_rows])]
        log.warning(
            "Moving %d jets from the test split to the training split: the initial run was "
            "trained on their events",
            len(moved_rows),
        )
        rows["train"] = np.union1d(rows["train"], moved_rows)
        rows["test"] = np.setdiff1d(rows["test"], moved_rows)
    return combined, Splits(**rows)


def _hash_on_all_hosts(sample: Sample) -> None:
    """Cache the fingerprints and signatures, with each process reading a shard of the jets."""
    compute_hashes_sharded(sample)
    if jax.process_count() > 1:
        all_rows = np.arange(len(sample))
        sample.signatures = hosts.map_sharded(lambda rows: sample[rows].signatures, all_rows)


def _remove_overlap(
    sample: Sample, rows: dict[str, np.ndarray], name: str, held_out_name: str
) -> np.ndarray:
    """Return `rows[name]` without the few jets whose events are in the held-out split."""
    split, held_out = sample[rows[name]], sample[rows[held_out_name]]
    if duplicate_count := JetIndex.from_sample(split).contains_jets(held_out).sum():
        raise InputError(
            f"{sample.name}: {duplicate_count} of the {held_out_name} jets are also {name} jets"
        )
    is_shared = JetIndex.from_sample(held_out).contains_events(split)
    shared_count = is_shared.sum()
    max_count = max(_MAX_OVERLAP_JETS, _MAX_OVERLAP_FRACTION * min(len(split), len(held_out)))
    if shared_count > max_count and not _is_pool_boundary(split, is_shared):
        raise InputError(
            f"{sample.name}: {shared_count} of the {name} jets are from the same events as "
            f"{held_out_name} jets (event_id {split.event_ids[is_shared][0]}, for example); "
            f"let train split by event, or generate with another seed; {_EVENT_ID_HINT}"
        )
    if shared_count:
        message = "Excluding %d %s jets whose events also have %s jets"
        log.warning(message, shared_count, name, held_out_name)
    return rows[name][~is_shared]


def _is_pool_boundary(split: Sample, is_shared: np.ndarray) -> bool:
    """Return whether the shared jets are from the few pile-up pools that slicing may divide."""
    if POOL_COLUMN not in split.per_jet:
        return False
    pool_ids = np.unique(split.per_jet[POOL_COLUMN][is_shared])
    return bool(pool_ids.all() and len(pool_ids) <= _MAX_OVERLAP_JETS and is_shared.mean() < 0.5)
