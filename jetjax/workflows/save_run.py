"""`save_run`: test a model that another loop has trained, and write it as a run."""

from pathlib import Path

import msgspec
import numpy as np
from flax import nnx

from jetjax._runtime.files import PathLike
from jetjax._runtime.progress import log
from jetjax.data.deduplication import JetIndex
from jetjax.data.hashing import compute_digest
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.evaluation.tables import MATCHED_WEIGHT, add_matched_weights
from jetjax.inputs.labelling import log_signal
from jetjax.runs import writing
from jetjax.runs.record import FORMAT_VERSION, Record
from jetjax.runs.run import Run, hash_weights
from jetjax.taggers import Tagger, named_tagger, probes
from jetjax.taggers.model import Model
from jetjax.taggers.trained import TrainedTagger
from jetjax.tasks import TaskOptions, select_task
from jetjax.training.results import write_results
from jetjax.training.splits import Splits


def save_run(model: Model, splits: Splits[Sample], output_directory: PathLike) -> Run:
    """Evaluate a trained classifier on the test split, and write it as a run.

    Every command takes the run, as it takes one from `train`. A run stores no code, so opening
    that of a custom tagger from its path requires the `Tagger` again.

    Args:
        model: from `build_model`, trained on the labels of `splits.train`. It is not modified.
        splits: from `split_sample`. The run records the training and validation jets, which later
            evaluations exclude.
        output_directory: a new or empty directory. If it holds this same run, nothing is written.

    Returns:
        The finished run.
    """
    directory = Path(output_directory)
    if not isinstance(model, Model):
        raise InputError(
            f"`model` must come from build_model, got {type(model).__name__}; for a custom net, "
            "pass Tagger(features, net) to build_model"
        )
    seen = _validate_splits(splits)
    train, _, test = splits = Splits(*splits)
    task = select_task(TaskOptions(), train, np.arange(len(train)))
    if task.output_sizes != model.task.output_sizes:
        raise InputError(
            f"`model` has {model.task.output_sizes[0]} outputs, but `splits` has "
            f"{len(train.classes)} classes: {', '.join(train.classes)}"
        )
    task.validate_sample(test, f"the {len(test)} jets of the test split")
    model = nnx.clone(model)
    model.task = nnx.static(task)
    model.eval()
    definition = None if _is_built_in(model, test) else _infer_definition(model)
    record = Record(
        FORMAT_VERSION,
        None if definition else model.tagger_name,
        {} if definition else dict(model.options),
        train.radius,
        data=compute_digest(*(split.digest().encode() for split in splits if len(split))),
        task=task,
        weights=compute_digest(hash_weights(model).encode(), msgspec.json.encode(model.scaling)),
    )
    if writing.has_finished_run(directory, record):
        return Run(directory, definition)
    log_signal(task)
    matched_weights = add_matched_weights(task, test.columns()).get(MATCHED_WEIGHT)
    with writing.open_run_writer(directory, record) as writer:
        writer.write_history([])
        tagger = write_results(writer, model, splits, seen, matched_weights)
    run = Run(directory, definition)
    run.tagger = tagger
    return run


def _validate_splits(splits: Splits[Sample]) -> JetIndex:
    """Raise unless `splits` can test a classifier, and return the index of the non-test jets."""
    if not (isinstance(splits, tuple) and [type(x) for x in splits] == [Sample] * 3):
        raise InputError("`splits` must be the three samples that split_sample returns")
    train, validation, test = splits
    if not (len(train) and len(test)):
        raise InputError(f"`splits` has {len(train)} training jets and {len(test)} test jets")
    if len(train.classes) < 2 or test.classes != train.classes:
        raise InputError(
            f"`splits` must have the same two or more classes in the training and test splits, got "
            f"{tuple(train.classes)} and {tuple(test.classes)}"
        )
    if len(train.classes) == 2 and train.classes.signal != train.classes[1]:
        raise InputError(
            f"{train.name}: label 1 ({train.classes[1]}) must be the signal; load the jets with "
            f"`signal={train.classes[1]!r}`"
        )
    seen = JetIndex.from_sample(Sample.concatenate([train, validation]))
    if overlap_count := seen.contains_jets(test).sum():
        raise InputError(f"{test.name}: {overlap_count} test jets are also in another split")
    return seen


def _is_built_in(model: Model, sample: Sample) -> bool:
    """Return whether the name and options of `model` rebuild it, which editing it may prevent."""
    if not model.tagger_name:
        return False
    probe = sample[probes.select_probe_rows(sample)].in_memory()
    definition = named_tagger(model.tagger_name, **dict(model.options))
    rebuilt = Model.create_abstract(definition, model.scaling, model.task)
    expected = probes.record_scores(TrainedTagger(model), probe)
    try:
        rebuilt.load_weights(model.get_weights())
        probes.verify_tagger(TrainedTagger(rebuilt), probe, expected)
    except InputError:
        log.warning("`model` differs from %s, so it is saved as a custom tagger", model.tagger_name)
        return False
    return True


def _infer_definition(model: Model) -> Tagger:
    return Tagger(model.features, model.net, tuning=model.tuning)  # type: ignore[arg-type]
