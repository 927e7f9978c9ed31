"""Class names: the rule that selects the signal, and functions that merge and match names.

A label is an index into the class names.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from jetjax.data.checks import JetError
from jetjax.data.columns import format_names, to_numeric_column
from jetjax.errors import InputError

type Names = tuple[str, ...]
type Choice = str | int | Sequence[str | int]

UNNAMED: Names = ("background", "signal")
MAX_CLASSES = 1000

_COMPLEMENT_PREFIX = "not "  # the class "not top" contains every class other than "top"
_NUMERIC_CHOICE_PATTERN = re.compile(r"[-\d.,]+")  # such as "10", "1,2" or "161-187"


def is_background(name: str) -> bool:
    """Return whether `name` identifies a background class."""
    return bool(re.search(r"qcd|background|bkg", name, re.IGNORECASE))


def infer_signal(
    names: Sequence[str],
    *,
    stated: str | None = None,
    label_one: str | None = None,
    first_input: str | None = None,
) -> str | None:
    """Select the signal among two classes. Every command and reader uses this one rule.

    Args:
        names: the class names. Their order has no effect.
        stated: the signal that the user specified.
        label_one: the class with label 1, if the data has the numeric labels 0 and 1.
        first_input: the class of the first input, if each input contains one class.

    Returns:
        The first of these that exists: `stated`, the only class that is not named as a background,
        the class with label 1, and `first_input`. None if none does, or if there are not exactly
        two classes.

    >>> infer_signal(["qcd", "top"], first_input="qcd"), infer_signal(["higgs", "light"])
    ('top', None)
    """
    if len(names) != 2:
        return None
    if stated is not None:
        return stated
    candidates = [name for name in names if not is_background(name)]
    if len(candidates) == 1:
        return candidates[0]
    if set(names) == {"0", "1"}:
        return "1"
    return label_one or first_input


class ClassNames(tuple[str, ...]):
    """The class names of a sample, in label order, and which of them is the signal.

    Attributes:
        signal: the result of `infer_signal`. If it is None, the sample can be loaded, scored and
            stored, but binary training requires the `signal` parameter.
    """

    signal: str | None

    def __new__(cls, names: Iterable[str] = (), signal: str | None = None) -> Self:
        instance = super().__new__(cls, names)
        instance.signal = signal
        return instance

    @classmethod
    def infer(cls, names: Sequence[str], **evidence: str | None) -> Self:
        """Return `names` with the signal `infer_signal(names, **evidence)`."""
        return cls(names, infer_signal(names, **evidence))

    def order_signal_last(self) -> Self:
        """Return the names as (background, signal), or raise if the signal is undecided."""
        if self.signal is None:
            raise InputError(
                f"the signal is ambiguous between the classes {' and '.join(self)}; "
                f"pass `signal={self[0]!r}` or `signal={self[1]!r}`"
            )
        return type(self)(sorted(self, key=lambda name: name == self.signal), self.signal)


def describe_signal(classes: Names) -> str:
    """Format the (background, signal) classes of a binary task for a message."""
    background, signal = ("label 0", "label 1") if classes == UNNAMED else classes
    return f"signal: {signal}; background: {background}"


def get_default_names(class_count: int) -> Names:
    """Return the names of classes that have only numeric labels."""
    return UNNAMED if class_count <= 2 else tuple(map(str, range(class_count)))


def has_default_names(names: Names) -> bool:
    return names == get_default_names(len(names))


def encode_labels(labels: np.ndarray, names: Sequence[str] | None) -> tuple[np.ndarray, ClassNames]:
    """Encode numeric or text `labels` as small integers, and return them with the class names."""
    if labels.dtype.kind == "U":
        unique_labels, inverse = np.unique(labels, return_inverse=True)
        present = unique_labels.tolist()
        if not names:
            names = ClassNames.infer(sorted(present, key=lambda name: not is_background(name)))
        if unknown := set(present).difference(names):
            raise InputError(f"the label {min(unknown)!r} is not among {format_names(names)}")
        labels = np.array([list(names).index(name) for name in present], int)[inverse]
    labels = to_numeric_column("label", labels, len(labels))
    class_count = len(names) if names else MAX_CLASSES
    invalid_rows = np.flatnonzero((labels < 0) | (labels >= class_count) | (labels % 1 != 0))
    if len(invalid_rows):
        row = int(invalid_rows[0])
        raise JetError(
            row,
            f": label is {labels[row]}; expected an integer from 0 to {class_count - 1} "
            "(for two classes, 1 for signal and 0 for background)",
        )
    names = validate_class_names(names or get_default_names(int(labels.max(initial=0)) + 1))
    return labels.astype(np.int8 if len(names) < 128 else np.int16, copy=False), names


def validate_class_names(names: Sequence[str]) -> ClassNames:
    """Validate class names. A plain sequence of two names the numeric labels 0 and 1."""
    if not isinstance(names, ClassNames):
        names = [names] if isinstance(names, str) else [str(name) for name in names]
        names = ClassNames.infer(names, label_one=names[-1] if names else None)
    if len(names) > MAX_CLASSES:
        raise InputError(f"there are {len(names)} classes; the limit is {MAX_CLASSES}")
    if len(set(names)) < len(names) or "" in names:
        raise InputError(f"class names must be unique and non-empty, got {format_names(names)}")
    return names


def merge_classes(names_per_sample: Sequence[Names]) -> tuple[ClassNames, list[np.ndarray]]:
    """Return the union of the samples' classes, and a map from each sample's labels into it.

    Named classes are merged by name. Unnamed classes are merged by label, where label 1 of two is
    the signal.
    """
    named = [
        validate_class_names(names) for names in names_per_sample if not has_default_names(names)
    ]
    if not named:
        union = validate_class_names(max(names_per_sample, key=len))
        return union, [np.arange(len(names)) for names in names_per_sample]

    all_names = tuple(dict.fromkeys(name for names in named for name in names))
    if len(all_names) == 2 and all(len(names) == 1 for names in named):
        first_input = all_names[0] if len(named) == 2 else None
        union = ClassNames.infer(all_names[::-1], first_input=first_input)
        if union.signal is not None:
            union = union.order_signal_last()
    else:
        signals = {names.signal for names in named} - {None}
        union = ClassNames.infer(all_names, stated=signals.pop() if len(signals) == 1 else None)

    unnamed_map = np.arange(len(union))
    if len(named) < len(names_per_sample):
        is_aligned = set(named) == {union} and max(map(len, names_per_sample)) == len(union)
        if not is_aligned or (len(union) == 2 and union.signal is None):
            raise InputError(
                f"some inputs name their classes ({format_names(union)}), and some do not"
            )
        if union.signal == union[0]:
            unnamed_map = unnamed_map[::-1]
    return union, [
        unnamed_map if has_default_names(names) else np.array([union.index(x) for x in names])
        for names in names_per_sample
    ]


def parse_class_names(choice: Choice) -> list[str]:
    """Parse one name, a comma-separated string or a sequence of either into a list of names."""
    items = [choice] if isinstance(choice, str | int) else choice
    return [name.strip().removeprefix("label_") for item in items for name in str(item).split(",")]


def get_selection_mask(names: Names, choice: Choice) -> np.ndarray:
    """Return a mask of the classes that `choice` selects by name or by range, as "161-187"."""
    selected = set(parse_class_names(choice))
    for item in parse_class_names(choice):
        if bounds := re.fullmatch(r"(\d{1,5})-(\d{1,5})", item):
            selected.update(map(str, range(int(bounds[1]), int(bounds[2]) + 1)))
    aliases = ("0", "1") if names == UNNAMED else names
    return np.array(
        [name in selected or alias in selected for name, alias in zip(names, aliases, strict=True)]
    )


def group_signal_and_background(
    names: Names, signal: Choice, background: Choice
) -> tuple[ClassNames, np.ndarray]:
    """Group classes into (background, signal). An empty choice is the complement of the other.

    Returns:
        The two new names, and the new label of each old class, which is -1 for neither.
    """
    signal_name, background_name = (
        ",".join(parse_class_names(signal)),
        ",".join(parse_class_names(background)),
    )
    in_signal, in_background = (
        get_selection_mask(names, signal),
        get_selection_mask(names, background),
    )
    overlap = np.flatnonzero(in_signal & in_background)
    if len(overlap):
        raise InputError(f"the class {names[overlap[0]]} is in both `signal` and `background`")
    if not background_name:
        background_name, in_background = _COMPLEMENT_PREFIX + signal_name, ~in_signal
    if not signal_name:
        signal_name, in_signal = _COMPLEMENT_PREFIX + background_name, ~in_background
    # Swapped labels keep the names of the choice, so that a run trained on them records the swap.
    if names == UNNAMED and not (in_signal[0] and in_background[1]):
        background_name, signal_name = UNNAMED
    binary_names = ClassNames.infer((background_name, signal_name), stated=signal_name)
    return binary_names, np.select([in_background, in_signal], [0, 1], -1)


def match_classes(run_classes: Names, names: Names) -> np.ndarray:
    """Return the index of each of `names` in `run_classes`, or -1 where the run lacks the class."""
    is_binary = len(names) == len(run_classes) == 2
    indices = np.full(len(names), -1)
    for index, run_class in enumerate(run_classes):
        choice = run_class.removeprefix(_COMPLEMENT_PREFIX)
        is_member = get_selection_mask(names, choice)
        if choice != run_class:
            is_member = ~is_member
            if is_binary and not _NUMERIC_CHOICE_PATTERN.fullmatch(choice):
                # The wildcard "signal" is not in the background "not top", and vice versa.
                is_member &= np.array(names) != UNNAMED[1 - index]
        indices[is_member & (indices < 0)] = index
    for label, name in enumerate(names):
        if name in run_classes:
            indices[label] = run_classes.index(name)

    if is_binary:
        # "signal" and "background" are wildcards: they match the side that is still unassigned.
        signal = validate_class_names(names).signal
        for label in np.flatnonzero(indices < 0).tolist():
            if indices[1 - label] >= 0:
                side = 1 - indices[1 - label]
            elif signal is not None:
                side = int(names[label] == signal)
            else:
                continue
            if names[label] in UNNAMED or run_classes[side] in UNNAMED:
                indices[label] = side
    elif len(names) == len(run_classes) and has_default_names(names) and (indices < 0).all():
        return np.arange(len(names))
    return indices


def have_same_sides(first: Names, second: Names) -> bool:
    """Return whether two (background, signal) pairs match, as ("qcd", "w") and ("not w", "w")."""
    first, second = ClassNames(first, first[1]), ClassNames(second, second[1])
    matches = match_classes(first, second).tolist(), match_classes(second, first).tolist()
    return [0, 1] in matches and [1, 0] not in matches
