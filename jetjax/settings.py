"""The settings of `train`, defined once for its keywords, its TOML files and its flags.

The command line imports this module at startup, so it must import neither JAX nor NumPy.
"""

from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, getdoc, signature
from math import inf
from textwrap import fill
from typing import Annotated, Any, NamedTuple, Self, get_args

import msgspec

from jetjax.errors import InputError, check_choice, check_minimum

Sources = str | list[str]  # in Python, also paths and samples
ClassNames = str | int | Sequence[str | int]
PYTHON_ARGUMENTS = "loss", "callbacks"  # those of `train` that are always objects
AUGMENTATION_NAMES = "rotate", "smear", "drop"
OPTIMIZER_NAMES = "adamw", "lion", "muon", "ranger"


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The settings that a run records. The tagger supplies those without a default."""

    epochs: Annotated[int, "the maximum number of epochs; the tagger's by default."]
    batch_size: Annotated[int, "jets per step, over all devices; the tagger's by default."]
    patience: Annotated[
        int,
        "stop after this many epochs without a lower validation loss. The weights with the lowest "
        "validation loss are saved.",
    ]
    learning_rate: Annotated[float, "the peak learning rate; the tagger's by default."]
    seed: Annotated[int, "seeds the initial weights, shuffling, dropout and augmentation."] = 0
    split_seed: Annotated[int, "seeds the assignment of event ids to the splits."] = 0
    val_fraction: Annotated[float, "the fraction of the data in the validation split."] = 0.1
    test_fraction: Annotated[float, "the fraction of the data in the test split."] = 0.2
    match_pt: Annotated[
        bool | None,
        "by default, the classes are reweighted to one pT spectrum for training if their spectra "
        "differ significantly. `match_pt=False` disables this, and `match_pt=True` also reweights "
        "the test split.",
    ] = None
    schedule: Annotated[
        str,
        "the learning rate schedule: constant; cosine, which decays to 0 at `epochs`; or "
        "flat-decay, which decays exponentially to 1% over the last 30% of the steps. The "
        "tagger's by default.",
    ] = "constant"
    warmup: Annotated[
        float,
        "the number of epochs of learning rate warmup. The default is 0 for a constant schedule, "
        "and otherwise min(1, epochs / 10).",
    ] = 0.0
    weight_decay: Annotated[
        float,
        "each step shrinks the weight matrices by this times the learning rate, as in AdamW. "
        "The tagger's by default.",
    ] = 0.0
    freeze: Annotated[
        bool, "with `init`, train only the head. The backbone's outputs are computed once."
    ] = False
    label_column: Annotated[
        str | None,
        "the per-jet column with the labels, in each input that has it. With comma-separated "
        "names, each input uses the first that it has. 'none' ignores columns that look like "
        "labels, which are otherwise an error.",
    ] = None
    weight_column: Annotated[str | None, "as `label_column`, for the weights."] = None
    decorrelate: Annotated[
        str | None,
        "decorrelate the background's score from this column, such as jet_mass or sd_mass. "
        "The default batch size is then at least 512.",
    ] = None
    decorrelate_strength: Annotated[
        float | None, "the coefficient of their distance correlation in the loss; 30 by default."
    ] = None
    bfloat16: Annotated[
        bool,
        "train the hidden layers in bfloat16. This is the default for attention and graph nets on "
        "a GPU that supports it. Kinematics, weights, statistics, the loss and all scores stay "
        "float32.",
    ] = False
    optimizer: Annotated[
        str | None,
        "adamw, lion, muon or ranger, instead of the tagger's optimizer. With lion, the default "
        "learning rate is a tenth of the tagger's.",
    ] = None
    augment: Annotated[
        str | None,
        "augmentations of each training batch: none, or any of rotate, smear and drop, separated "
        "by commas. They precede a custom tagger's own.",
    ] = None
    max_gradient_norm: Annotated[
        float | None,
        "with a named `optimizer`, clip the gradient to this global norm; 1 by default, and 0 "
        "disables clipping.",
    ] = None

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Convert each of `values`, which may be NumPy scalars, to the type of its setting."""
        if values.get("schedule", "constant") != "constant":
            values = {"warmup": min(1.0, values["epochs"] / 10), **values}
        if values.get("optimizer"):
            values = {"max_gradient_norm": 1.0, **values}
        return cls(**{name: SETTINGS[name].convert(value) for name, value in values.items()})

    @property
    def augmentation_names(self) -> list[str]:
        """The entries of `augment`."""
        if self.augment is None or self.augment == "none":
            return []
        return [name.strip() for name in self.augment.split(",")]

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "patience"):
            check_minimum(name, getattr(self, name), 1)
        for name in ("seed", "split_seed"):
            if not 0 <= getattr(self, name) < 2**32:
                raise InputError(f"{name} must be from 0 to 2^32 - 1, not {getattr(self, name)}")
        if not 0 < self.learning_rate < inf:
            raise InputError(f"learning_rate must be positive, not {self.learning_rate}")
        check_choice("schedule", self.schedule, ("constant", "cosine", "flat-decay"))
        for name in self.augmentation_names:
            check_choice("augment", name, AUGMENTATION_NAMES)
        if self.optimizer is not None:
            check_choice("optimizer", self.optimizer, OPTIMIZER_NAMES)
        elif self.max_gradient_norm is not None:
            raise InputError("`max_gradient_norm` requires a name in `optimizer`, such as adamw")
        if not 0 <= self.warmup < self.epochs:
            raise InputError(
                f"warmup must be from 0 to under epochs={self.epochs}, not {self.warmup}"
            )
        if not 0 <= self.weight_decay * self.learning_rate < 1:
            raise InputError(
                f"weight_decay must be from 0 to under 1 / learning_rate, not {self.weight_decay}"
            )
        for name in ("decorrelate_strength", "max_gradient_norm"):
            if not 0 <= (getattr(self, name) or 0) < inf:
                raise InputError(f"{name} must be finite and >= 0, not {getattr(self, name)}")
        fractions = self.val_fraction, self.test_fraction
        if not (min(fractions) > 0 and sum(fractions) < 1):
            raise InputError(
                f"val_fraction={self.val_fraction} and test_fraction={self.test_fraction} must be "
                "positive, and sum to under 1"
            )


class DataSettings(msgspec.Struct, frozen=True):
    """The settings that select the jets, the task and the initial run."""

    val: Annotated[
        Sources | None,
        "validation jets, instead of a fraction of the data. Their classes are matched by name.",
    ] = None
    test: Annotated[Sources | None, "as `val`, for the test jets."] = None
    target: Annotated[
        str | None,
        "a per-jet column to learn by regression, instead of the classes. An input's own column "
        "takes precedence over a computed column of the same name, such as jet_mass.",
    ] = None
    init: Annotated[
        str | None,
        "a run of the same tagger, which provides the options, initial weights and feature "
        "scaling. The output layer is reinitialized if the classes, signal or target differ.",
    ] = None
    signal: Annotated[
        ClassNames,
        "the signal classes, such as Tbqq or 0-14. An unlabelled input is named by its file stem.",
    ] = ()
    background: Annotated[ClassNames, "the background classes; all others by default."] = ()
    classes: Annotated[
        ClassNames, "train on only these classes. More than two are labelled in this order."
    ] = ()
    against: Annotated[
        str | None, "of more than two classes, the background for the reported rejections."
    ] = None
    extra_inputs: Annotated[
        Sequence[str],
        "additional inputs of a particle-level tagger: extras, or expressions such as "
        "arcsinh(d0val / d0err) or sv.dxy. A few distinct integers are categories; append :number "
        "or :category to override that.",
    ] = ()
    collections: Annotated[
        Sequence[str], "collections, such as sv, that the tagger joins to the constituents."
    ] = ()
    auxiliary_targets: Annotated[
        Sequence[str],
        "further targets to learn, per jet or per constituent: a column, or NAME=EXPRESSION. Text "
        "and a few distinct integers are categories; append :number or :category to override "
        "that, and then :WEIGHT for a loss weight other than 1. NaN is a missing value.",
    ] = ()
    radius: Annotated[float | None, "the jet radius, for data that does not state it."] = None
    extrapolate: Annotated[bool, "accept inputs from different detectors."] = False


class Setting(NamedTuple):
    """One field of `DataSettings` or `Settings`. A `default` of None is resolved by `train`."""

    type: Any
    description: str
    default: Any

    def convert(self, value: Any) -> Any:
        """Return `value` as the built-in type of this setting."""
        return (get_args(self.type) or (self.type,))[0](value)


def _describe_field(field: msgspec.structs.FieldInfo) -> Setting:
    is_resolved = field.required or field.name in ("schedule", "warmup", "weight_decay", "bfloat16")
    field_type, description = get_args(field.type)
    return Setting(field_type, description, None if is_resolved else field.default)


SETTINGS = {
    field.name: _describe_field(field)
    for struct in (DataSettings, Settings)
    for field in msgspec.structs.fields(struct)
}


def partition_settings(
    arguments: Mapping[str, Any],
) -> tuple[DataSettings, dict[str, Any], dict[str, Any]]:
    """Return the data settings, the stated fields of `Settings`, and the tagger's options."""
    stated = {name: value for name, value in arguments.items() if value is not None}

    def select_fields(struct: Any) -> dict[str, Any]:
        return {name: stated[name] for name in struct.__struct_fields__ if name in stated}

    options = {name: value for name, value in arguments.items() if name not in SETTINGS}
    return DataSettings(**select_fields(DataSettings)), select_fields(Settings), options


def document_settings[Function: Callable[..., Any]](function: Function) -> Function:
    """Add every setting to the signature and docstring of a function that takes `**options`."""
    original = signature(function)
    *named, variadic = original.parameters.values()
    settings = {name: x for name, x in SETTINGS.items() if name not in original.parameters}
    added = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=x.default) for name, x in settings.items()
    ]
    function.__signature__ = original.replace(parameters=[*named, *added, variadic])  # type: ignore[attr-defined]
    entries = "".join(
        fill(f"{name}: {x.description}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        + "\n"
        for name, x in settings.items()
    )
    last_entry = f"    {variadic.name}: "
    function.__doc__ = (getdoc(function) or "").replace(last_entry, entries + last_entry)
    return function
