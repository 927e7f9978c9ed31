"""Join the inputs of a command into one labelled sample, and match its classes to a run's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jetjax._runtime.progress import log
from jetjax.data import classes as class_names
from jetjax.data.classes import (
    UNNAMED,
    Choice,
    ClassNames,
    Names,
    describe_signal,
    infer_signal,
    is_background,
    match_classes,
)
from jetjax.data.columns import format_names
from jetjax.data.sample import Sample
from jetjax.errors import InputError, prefix_errors
from jetjax.inputs.options import (
    LabelOptions,
    get_input_names,
    load_inputs,
    log_excluded_jets,
    validate_columns_exist,
    validate_unused_labels,
    validate_unused_weights,
)
from jetjax.io.loading import Data
from jetjax.tasks import Task


def load_labelled(data: Data, **options: Any) -> Sample:
    """Load one labelled sample from one or more inputs. `options` are those of `LabelOptions`."""
    label_options = LabelOptions(**options)
    samples = load_inputs(data, label_options)
    validate_columns_exist(samples, label_options)
    validate_unused_weights(samples, label_options)
    return join_labelled(samples, label_options)


def join_labelled(
    samples: Sequence[Sample], options: LabelOptions, run_classes: Names = ()
) -> Sample:
    """Concatenate inputs into a sample of at least two classes, which are merged by name.

    An unlabelled input is one class: signal or background if there are two inputs, and otherwise a
    class named after its file. Of two inputs, one that is named after one of the two `run_classes`
    is on the same side as that class.
    """
    validate_unused_labels(samples, options)
    sides = run_classes if len(run_classes) == 2 else UNNAMED
    if all(sample.labels is None for sample in samples):
        samples = _assign_class_per_input(samples, options, sides)
    else:
        samples = _label_remaining_inputs(samples, options, sides)
    joined = Sample.concatenate(samples)
    if joined.labels is None:
        raise InputError(
            f"{joined.name}: every jet is of the class {joined.classes[0]}, but at least 2 classes "
            "are required; rename one with `jetjax convert --label` or Sample.replace(classes=...)"
        )
    return joined


def join_with_optional_labels(samples: Sequence[Sample]) -> Sample:
    """Concatenate inputs, and drop the labels unless every input has classes."""
    if not all(sample.classes for sample in samples):
        samples = [sample.replace(labels=None) for sample in samples]
    return Sample.concatenate(samples)


def select_classes(sample: Sample, classes: Choice = (), min_class_count: int = 2) -> Sample:
    """Restrict `sample` to `classes`, in that order. The default is the classes that have jets."""
    requested = class_names.parse_class_names(classes)
    if not requested and len(sample.classes) == 2:
        return sample
    present_labels = np.unique(sample.class_numbers)
    present = [sample.classes[label] for label in present_labels] if sample.classes else []
    with prefix_errors(sample.name):
        stated = class_names.validate_class_names(sample.classes).signal
        selected = requested or present
        names = ClassNames.infer(selected, stated=stated if stated in selected else None)
        indices = match_classes(class_names.validate_class_names(names), sample.classes)
        matched = indices[present_labels] if present else ()
        for index, name in enumerate(names):
            if index not in matched:
                raise InputError(
                    f"no jet is of class {name}; the classes are {format_names(present)}"
                )
        if len(names) < min_class_count:
            raise InputError(
                f"every jet is of the class {names[0]}, but at least {min_class_count} classes "
                "are required"
            )
    return _relabel_sample(sample, names, indices)


def order_signal_last(sample: Sample, inputs: Sequence[Sample]) -> Sample:
    """Relabel a two-class `sample`, joined from `inputs`, so that the signal has label 1."""
    is_one_class_each = len(inputs) == 2 and all(
        len(np.unique(part.class_numbers)) == 1 for part in inputs
    )
    names = ClassNames.infer(
        sample.classes,
        stated=class_names.validate_class_names(sample.classes).signal,
        first_input=sample.classes[sample.class_numbers[0]] if is_one_class_each else None,
    )
    with prefix_errors(sample.name):
        ordered = names.order_signal_last()
    return sample.relabelled(ordered, np.array([ordered.index(name) for name in names]))


def relabel_for_run(run_classes: Names, sample: Sample) -> Sample:
    """Relabel `sample` with `run_classes`, matched by name, and exclude jets of other classes."""
    indices = match_classes(run_classes, sample.classes)
    present_labels = np.unique(sample.class_numbers)
    unknown = [sample.classes[label] for label in present_labels if indices[label] < 0]
    if unknown and len(set(indices[present_labels].tolist()) - {-1}) < len(run_classes):
        raise InputError(
            f"{sample.name}: has jets of {format_names(unknown)}, but the run's classes are "
            f"{format_names(run_classes)}; rename them with Sample.replace(classes=...), or for "
            "two classes pass `signal` and `background`"
        )
    return _relabel_sample(sample, run_classes, indices)


def get_run_labels(run_classes: Names, samples: Sequence[Sample]) -> list[np.ndarray]:
    """Return each input's labels as indices into `run_classes`, with -1 for an unknown class."""
    # Single-class inputs are matched together, since their order can determine the signal.
    single_classes = [sample.classes for sample in samples if len(sample.classes) == 1]
    single_indices = {}
    if single_classes:
        names, _ = class_names.merge_classes(single_classes)
        single_indices = dict(zip(names, match_classes(run_classes, names), strict=True))

    def get_labels(sample: Sample) -> np.ndarray:
        if len(sample.classes) > 1:
            return match_classes(run_classes, sample.classes)[sample.class_numbers]
        return np.full(len(sample), single_indices[sample.classes[0]] if sample.classes else -1)

    return [get_labels(sample) for sample in samples]


def log_signal(task: Task) -> None:
    """Log which class `task` treats as the signal, or as the background of several."""
    if len(task.classes) == 2:
        log.info("Classes: %s", describe_signal(task.classes))
    elif task.classes:
        log.info(
            "Classes: %s; background: %s", format_names(task.classes), task.classes[task.background]
        )


def validate_single_detector(sample: Sample, extrapolate: bool) -> None:
    if len(sample.detectors) > 1 and not extrapolate:
        raise InputError(
            f"{sample.name}: these jets have different detectors "
            f"({format_names(sample.detectors)}), which a tagger could learn to distinguish; pass "
            "`extrapolate=True` to continue"
        )


def _relabel_sample(sample: Sample, names: Names, indices: np.ndarray) -> Sample:
    relabelled = sample.relabelled(names, indices)
    log_excluded_jets(len(sample) - len(relabelled))
    return relabelled


def _assign_class_per_input(
    samples: Sequence[Sample], options: LabelOptions, sides: Names
) -> list[Sample]:
    """Name the class of each unnamed input. Two inputs get the (background, signal) `sides`."""
    names = get_input_names(samples)
    unnamed = [name for name, sample in zip(names, samples, strict=True) if not sample.classes]
    if len(samples) == 2 and unnamed:
        own_names = ["".join(x.classes) or name for x, name in zip(samples, names, strict=True)]
        signal = _find_signal_input(own_names, sides)
        ordered = samples[1 - signal], samples[signal]
        for sample, side in zip(ordered, UNNAMED, strict=True):
            validate_unused_labels([sample.replace(classes=sample.classes or [side])], options)
        log.info("Signal input: %s; background input: %s", ordered[1].name, ordered[0].name)
        names = [sides[index == signal] for index in range(2)]
    elif len(samples) == 1 or (unnamed and len(set(unnamed)) < len(samples)):
        raise _make_missing_labels_error(samples)
    return [
        sample if sample.classes else sample.replace(classes=[name])
        for sample, name in zip(samples, names, strict=True)
    ]


def _find_signal_input(names: Sequence[str], sides: Names) -> int:
    """Return the index of the signal among two inputs' `names`, given a run's two classes."""
    # The index makes the candidates distinct, and stops a stem from counting as a label.
    candidates = [f"{index}:{name}" for index, name in enumerate(names)]
    stated = None
    if sides != UNNAMED:
        for index in range(2):
            if names[index] == sides[1] or names[1 - index] == sides[0]:
                stated = candidates[index]
    signal = infer_signal(candidates, stated=stated, first_input=candidates[0])
    return int(signal == candidates[1])


def _label_remaining_inputs(
    samples: Sequence[Sample], options: LabelOptions, sides: Names
) -> list[Sample]:
    """Label the unlabelled inputs that accompany inputs with the numeric labels 0 and 1.

    Such an input is background if it is named as one. Otherwise, if it is one of two inputs and the
    other contains a single class, it is the opposite class.
    """
    labelled = [sample for sample in samples if sample.labels is not None]
    if any(sample.classes != UNNAMED for sample in labelled):
        return list(samples)
    present_labels = np.unique(labelled[0].class_numbers)
    is_swapped = match_classes(sides, UNNAMED).tolist() == [1, 0]  # the run's signal is label 0
    results = []
    for sample, name in zip(samples, get_input_names(samples), strict=True):
        if sample.labels is None:
            if is_background("".join(sample.classes) or name):
                label = int(is_swapped)
            elif len(samples) == 2 and len(present_labels) == 1:
                label = 1 - int(present_labels[0])
            else:
                raise _make_missing_labels_error([sample])
            validate_unused_labels([sample.replace(classes=[UNNAMED[label]])], options)
            side = UNNAMED[label != is_swapped]
            log.info("%s: has no labels, and counts as %s", sample.name, side)
            sample = sample.replace(labels=np.full(len(sample), label))
        results.append(sample)
    return results


def _make_missing_labels_error(samples: Sequence[Sample]) -> InputError:
    return InputError(
        f"{' + '.join(sample.name for sample in samples)}: has no labels; pass labelled jets, or "
        "one input per class (of two, the signal first)"
    )
