"""Class names for the labels in a file, which may be arbitrary numbers or text."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jetjax.data import classes
from jetjax.data.checks import JetError
from jetjax.data.classes import MAX_CLASSES, ClassNames, Names, has_default_names
from jetjax.data.columns import format_names
from jetjax.data.sample import Sample
from jetjax.errors import InputError

# The option `classes`: the names of the labels 0, 1 and so on, or the name of each label.
StatedClasses = Sequence[str] | Mapping[str | int, str]


def parse_stated_classes(stated: StatedClasses) -> Names:
    """Return the distinct class names of `stated`, in order."""
    if not isinstance(stated, Mapping):
        return classes.validate_class_names(stated)
    name_by_label = _get_name_by_label(stated)
    label_one = name_by_label["1"] if name_by_label.keys() == {"0", "1"} else None
    names = list(dict.fromkeys(name_by_label.values()))
    return classes.validate_class_names(ClassNames.infer(names, label_one=label_one))


def _get_name_by_label(stated: StatedClasses) -> dict[str, str]:
    pairs = stated.items() if isinstance(stated, Mapping) else enumerate(stated)
    return {str(label): name for label, name in pairs}


def apply_stated_classes(labels: np.ndarray, stated: StatedClasses) -> np.ndarray:
    """Return the class name of each label. A label that `stated` omits raises `JetError`."""
    name_by_label = _get_name_by_label(stated)
    unique_labels, inverse = np.unique(labels, return_inverse=True)
    if labels.dtype.kind != "U":
        unique_labels = _format_numbers(unique_labels)
    elif not isinstance(stated, Mapping):
        name_by_label = {name: name for name in stated}
    for index, label in enumerate(unique_labels.tolist()):
        if label not in name_by_label:
            raise JetError(
                (inverse == index).argmax(),
                f": label is {label}, but `classes` names only {format_names(name_by_label)}",
            )
    return np.array([name_by_label[label] for label in unique_labels], str)[inverse]


def infer_classes(chunks: Iterable[np.ndarray]) -> Names:
    """Return the class names for a file's labels, given in `chunks`.

    Non-negative integers are class indices and get default names. Any other label is a name.
    """
    unique_labels: np.ndarray | None = None
    for chunk in chunks:
        merged = chunk if unique_labels is None else np.concatenate([unique_labels, chunk])
        unique_labels = np.unique(merged)
        if len(unique_labels) > MAX_CLASSES:
            raise InputError(f"has more than {MAX_CLASSES} distinct labels, which is the limit")
    if unique_labels is None or not len(unique_labels):
        return ()
    if unique_labels.dtype.kind == "U":
        if "" in unique_labels:
            raise InputError("has a jet without a label")
        return classes.encode_labels(unique_labels, None)[1]
    # A non-finite label is reported with its jet index when its chunk is loaded.
    numbers = unique_labels[np.isfinite(unique_labels)]
    if ((numbers >= 0) & (numbers < MAX_CLASSES) & (numbers % 1 == 0)).all():
        return classes.get_default_names(int(numbers.max(initial=0)) + 1)
    return ClassNames.infer(_format_numbers(numbers).tolist())


def convert_labels(labels: np.ndarray, names: Names) -> np.ndarray:
    """Convert `labels` to what `Sample` accepts together with `names` from `infer_classes`."""
    if labels.dtype.kind == "U" or has_default_names(names):
        return labels
    unique_labels, inverse = np.unique(labels, return_inverse=True)
    return _format_numbers(unique_labels)[inverse]


@np.errstate(invalid="ignore")
def _format_numbers(numbers: np.ndarray) -> np.ndarray:
    return np.array([str(int(x) if x % 1 == 0 else x) for x in numbers], str)


def merge_numeric_classes(names_per_file: Sequence[Names]) -> Names | None:
    """Return the union of the files' labels if all are numeric and some are not class indices.

    For example, one file may contain only the label 1, and another -1 and 1. Otherwise return None.
    """
    named = {name for names in names_per_file if not has_default_names(names) for name in names}
    if not all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in named):
        return None
    if all(name.isdigit() and int(name) < MAX_CLASSES for name in named):
        return None
    index_count = max(map(len, filter(has_default_names, names_per_file)), default=0)
    return ClassNames.infer(sorted(named.union(map(str, range(index_count))), key=float))


def apply_numeric_classes(sample: Sample, names: Names | None) -> Sample:
    """Relabel `sample` with the `names` from `merge_numeric_classes`."""
    if names is None or sample.labels is None:
        return sample
    numbers: Iterable[str] = sample.classes
    if has_default_names(sample.classes):
        numbers = map(str, range(len(sample.classes)))
    return sample.relabelled(names, np.array([names.index(number) for number in numbers]))
