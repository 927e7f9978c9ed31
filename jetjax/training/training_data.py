"""The data of a training run: the sample, its splits and the task."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from jetjax.data.classes import Choice, parse_class_names
from jetjax.data.columns import RESERVED_COLUMNS
from jetjax.data.deduplication import JetIndex
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.inputs.labelling import (
    join_labelled,
    join_with_optional_labels,
    order_signal_last,
    relabel_for_run,
    select_classes,
    validate_single_detector,
)
from jetjax.inputs.options import (
    LabelOptions,
    load_inputs,
    validate_columns_exist,
    validate_unused_weights,
)
from jetjax.io.loading import Data
from jetjax.runs.run import Run
from jetjax.settings import DataSettings, Settings
from jetjax.tasks import AnyTask, TaskOptions, select_task
from jetjax.tasks.spectators import add_spectators
from jetjax.training.splits import Splits, split_samples


def load_training_samples(
    sources: dict[str, Data], settings: DataSettings, options: LabelOptions, init_run: Run | None
) -> tuple[dict[str, Sample], str | None]:
    """Load the `sources` "data", and optionally "val" and "test", with identical classes.

    Returns:
        The samples under the same keys, and the name of the column that the target refers to.
    """
    classes, radius = settings.classes, settings.radius
    if parse_class_names(classes) and options.selects_signal:
        options, classes = _restrict_selection(options, classes), ()
    inputs: dict[str, list[Sample]] = {}
    for key, source in sources.items():
        inputs[key] = load_inputs(source, options, radius)
        radii = {sample.radius for sample in inputs["data"]}
        radius = radii.pop() if len(radii) == 1 else None
    all_inputs = [sample for samples in inputs.values() for sample in samples]
    target = _resolve_target(settings.target, all_inputs)
    validate_columns_exist(all_inputs, options)
    validate_unused_weights(all_inputs, options, target)
    if target is None:
        return _join_for_classification(inputs, options, classes, init_run), None
    return _join_for_regression(inputs, classes), target


def _restrict_selection(options: LabelOptions, classes: Choice) -> LabelOptions:
    """Fill in an unspecified signal or background with the remaining `classes`."""
    signal, background = parse_class_names(options.signal), parse_class_names(options.background)
    remaining = [name for name in parse_class_names(classes) if name not in signal + background]
    return options._replace(signal=signal or remaining, background=background or remaining)


def _resolve_target(target: str | None, samples: Iterable[Sample]) -> str | None:
    """Prefer an input's own column, which `Sample` has renamed, to the computed one of its name."""
    renamed_target = f"input_{target}"
    if target in RESERVED_COLUMNS and any(renamed_target in sample.per_jet for sample in samples):
        return renamed_target
    return target


def _join_for_classification(
    inputs: dict[str, list[Sample]], options: LabelOptions, classes: Choice, init_run: Run | None
) -> dict[str, Sample]:
    data = select_classes(join_labelled(inputs["data"], options), classes)
    init_classes = init_run.task.training_task.classes if init_run else ()
    if len(data.classes) == 2:
        data = order_signal_last(data, inputs["data"])
    elif not parse_class_names(classes) and sorted(init_classes) == sorted(data.classes):
        data = relabel_for_run(init_classes, data)  # preserves the meaning of the net's outputs
    held_out = {
        key: relabel_for_run(data.classes, join_labelled(parts, options, data.classes))
        for key, parts in inputs.items()
        if key != "data"
    }
    return {"data": data} | held_out


def _join_for_regression(inputs: dict[str, list[Sample]], classes: Choice) -> dict[str, Sample]:
    samples = {key: join_with_optional_labels(parts) for key, parts in inputs.items()}
    if parse_class_names(classes):
        samples = {key: select_classes(x, classes, min_class_count=1) for key, x in samples.items()}
    if len({sample.classes for sample in samples.values()}) > 1:  # a regression needs no labels
        return {key: sample.replace(labels=None) for key, sample in samples.items()}
    return samples


class TrainingData(NamedTuple):
    """All jets of a run as one sample, with its splits and task.

    Attributes:
        reuses_output_layer: whether the `init` run was trained on the same task.
    """

    sample: Sample
    splits: Splits
    task: AnyTask
    reuses_output_layer: bool

    @classmethod
    def from_samples(
        cls,
        samples: dict[str, Sample],
        options: DataSettings,
        settings: Settings,
        init_run: Run | None,
    ) -> Self:
        """Split the result of `load_training_samples`, and fit the task to the training split."""
        seen = init_run.seen if init_run else JetIndex()
        sample, splits = split_samples(
            samples["data"], samples.get("val"), samples.get("test"), settings, seen
        )
        validate_single_detector(sample, options.extrapolate)
        sample = add_spectators(sample, filter(None, [settings.decorrelate]))
        if not len(splits.train):
            raise InputError(
                f"{sample.name}: the training split is empty: {len(sample)} jets, "
                f"`val_fraction={settings.val_fraction}`, `test_fraction={settings.test_fraction}`"
            )
        task = select_task(TaskOptions(options.target, options.against), sample, splits.train)
        if init_run is None:
            return cls(sample, splits, task, reuses_output_layer=False)
        continued_task = task.match_previous_task(init_run.task.training_task)
        return cls(sample, splits, continued_task or task, continued_task is not None)

    def validate_splits(self) -> None:
        """Raise if any split has too few effective jets of a class."""
        self.task.validate_sample(self.sample, "these jets")
        for name, rows in self.splits._asdict().items():
            self.task.validate_sample(
                self.sample[rows], f"the {len(rows)} jets of the {name} split", rows
            )
