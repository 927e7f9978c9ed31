"""`train`: fit a tagger to jets and write a run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
import optax

from jetjax._runtime import hosts
from jetjax._runtime.files import PathLike
from jetjax._runtime.progress import log
from jetjax.data.deduplication import JetIndex
from jetjax.data.hashing import compute_digest
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.inputs.options import LabelOptions
from jetjax.io.loading import Data
from jetjax.runs import writing
from jetjax.runs.record import FORMAT_VERSION, Record
from jetjax.runs.run import Run, open_run
from jetjax.runs.settings_file import format_settings
from jetjax.settings import DataSettings, Settings, document_settings, partition_settings
from jetjax.taggers import Tagger, get_option_names, named_tagger
from jetjax.taggers.auxiliary_models import attach_auxiliary_targets
from jetjax.taggers.declared_inputs import OPTION_NAMES
from jetjax.taggers.importing import TaggerImport, import_tagger, is_import_name
from jetjax.taggers.input_checks import validate_inputs
from jetjax.taggers.input_fitting import fit_input_options
from jetjax.taggers.trained import TrainedTagger
from jetjax.tasks.auxiliary_fitting import fit_auxiliary_targets
from jetjax.training.fitting import Callback, TrainingConfig, fit_model
from jetjax.training.losses import Loss, adapt_custom_loss
from jetjax.training.optimizers import create_named_optimizer
from jetjax.training.reference_outputs import probe_custom_code
from jetjax.training.results import write_results
from jetjax.training.splits import Splits
from jetjax.training.training_data import TrainingData, load_training_samples
from jetjax.training.weighting import match_pt_spectra

_DECORRELATION_STRENGTH = 30.0  # on W jets, 10 left most of the mass peak, and 60 gained little
# Few jets appear correlated by chance, and the penalty's memory is quadratic in the batch size.
_DECORRELATION_BATCH_SIZE, _MAX_DECORRELATION_BATCH_SIZE = 512, 16_384


@document_settings
def train(
    tagger: str | Tagger,
    data: Data,
    out: PathLike,
    *,
    optimizer: str | optax.GradientTransformation | None = None,
    loss: Loss | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> Run:
    """Train a tagger on all devices, evaluate it on a test split, and write the run.

    Each class contributes equally to the loss. Within a class, event weights keep their sign.

    Of two classes, the signal is the first of these that applies: the class that `signal` or
    `background` specifies; the class that is not named as a background (qcd, bkg, background);
    label 1 of the numeric labels 0 and 1; the first of two inputs. Otherwise `signal` is required.

    Args:
        tagger: a tagger's name, such as "nbody"; a custom `Tagger`; or the "MODULE:NAME" from
            which to import a `Tagger`, or a function that returns one.
        data: a `Sample` or a path, or a list of them, with jets of at least two classes. An
            unlabelled input is one class, named after its file.
        out: the run directory. If it contains this same run, training resumes, or does nothing if
            the run is finished.
        optimizer: "adamw", "lion", "muon", "ranger" or any Optax optimizer, instead of the
            tagger's. With "lion", the default learning rate is a tenth of the tagger's.
        loss: `loss(outputs, targets)`, returning one value per jet as Optax's losses do. `targets`
            are integer labels or the scaled regression target. It receives the entire batch. With
            a third argument it also receives the batch's columns, and may return a scalar.
        callbacks: functions that process 0 calls after each epoch, with a dict of its metrics.
        options: options of a named tagger, such as `m=5` or `mass=False`.

    Returns:
        The finished run.
    """
    out = Path(out)
    if isinstance(optimizer, str):
        options["optimizer"], optimizer = optimizer, None
    data_settings, stated, options = partition_settings(options)
    _validate_arguments(data_settings, stated, optimizer, callbacks)
    existing = hosts.broadcast_from_primary(lambda: writing.read_existing_record(out))
    init_run = None if data_settings.init is None else open_run(data_settings.init)

    held_out = {"val": data_settings.val, "test": data_settings.test}
    sources = {"data": data} | {key: x for key, x in held_out.items() if x is not None}
    columns = stated.get("label_column"), stated.get("weight_column")
    label_options = LabelOptions(*columns, data_settings.signal, data_settings.background)
    samples, target = load_training_samples(sources, data_settings, label_options, init_run)
    data_settings = msgspec.structs.replace(data_settings, target=target)

    definition, tagger_import = _define_tagger(tagger, options, samples["data"], init_run)
    settings = _resolve_settings(stated, definition, existing, has_optimizer=bool(optimizer))
    training_data = TrainingData.from_samples(samples, data_settings, settings, init_run)
    if input_options := _fit_declared_inputs(data_settings, training_data, init_run):
        options |= input_options
        definition, tagger_import = _define_tagger(tagger, options, samples["data"], init_run)
    custom_tagger = None if definition.name else definition
    init_run = init_run and open_run(init_run, custom_tagger)
    if custom_tagger or optimizer or loss:
        definition = replace(definition, tuning=definition.tuning._replace(wide_vectors=False))
    definition = _add_auxiliary_targets(definition, data_settings, training_data, init_run)
    if settings.optimizer:
        create_optimizer = partial(
            create_named_optimizer, settings.optimizer, settings.max_gradient_norm
        )
        definition = replace(definition, optimizer=create_optimizer)
    batch_loss = adapt_custom_loss(loss) if loss else None
    config = TrainingConfig(definition, settings, optimizer, batch_loss, init_run)

    record = _build_record(config, training_data, tagger_import)
    if writing.has_finished_run(out, record):
        return _validate_finished_run(Run(out, custom_tagger), training_data.sample)
    if existing is None:  # a resumed run was validated when it started
        training_data.validate_splits()
        # The training loop checks the other jets, but the test comes after all epochs.
        validate_inputs(definition.features, training_data.sample[training_data.splits.test])
    with writing.open_run_writer(out, record) as writer:
        writer.write_settings(format_settings(record, sources, init_run, out, data_settings))
        trained = _fit_and_test(config, training_data, writer, callbacks)
    run = Run(out, custom_tagger)
    run.tagger = trained
    return run


def _fit_and_test(
    config: TrainingConfig,
    data: TrainingData,
    writer: writing.RunWriter,
    callbacks: Sequence[Callback],
) -> TrainedTagger:
    sample, rows, task, _ = data
    if negative_count := (sample.weights < 0).sum():
        log.warning("%d jets have negative weights, which are used with their sign", negative_count)
    matched = match_pt_spectra(task, sample, rows, config.settings.match_pt)
    weighted = sample if matched is None else matched
    model = fit_model(config, data._replace(sample=weighted), writer, callbacks)
    splits = Splits(*(weighted[indices] for indices in rows))
    matched_weights = None
    if matched is not None and not config.settings.match_pt:
        splits, matched_weights = splits._replace(test=sample[rows.test]), splits.test.weights
    seen = JetIndex.from_sample(sample[np.concatenate([rows.train, rows.validation])])
    if config.init_run:
        seen = config.init_run.seen.merge_with(seen)
    return write_results(writer, model, splits, seen, matched_weights)


def _validate_arguments(
    data_settings: DataSettings, stated: dict[str, Any], optimizer: Any, callbacks: Any
) -> None:
    if optimizer and (stated.get("learning_rate") or stated.get("weight_decay")):
        raise InputError(
            "pass an Optax `optimizer`, or `learning_rate` and `weight_decay`, but not both"
        )
    if stated.get("freeze") and data_settings.init is None:
        raise InputError("`freeze` requires `init`, the run whose backbone is frozen")
    if "decorrelate_strength" in stated and "decorrelate" not in stated:
        raise InputError("`decorrelate_strength` requires a column in `decorrelate`")
    if stated.get("decorrelate") and data_settings.target:
        raise InputError("`decorrelate` cannot be used with `target`: it requires a background")
    if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
        raise InputError(f"`callbacks` must be a list of functions, got {callbacks!r}")


def _define_tagger(
    tagger: str | Tagger, options: dict[str, Any], sample: Sample, init_run: Run | None
) -> tuple[Tagger, TaggerImport | None]:
    """Return the definition, whose `name` is None unless it is built in, and any import of it."""
    init = init_run.record if init_run else None
    if isinstance(tagger, Tagger):
        if options:
            raise InputError(f"unknown option {min(options)!r}; only named taggers take options")
        return replace(tagger, name=None), None
    if is_import_name(tagger):
        recorded = init.tagger_import if init else None
        definition, tagger_import = import_tagger(tagger, options, recorded, sample.radius)
        return replace(definition, name=None), tagger_import
    if init_run and init_run.record.tagger != tagger:
        actual = init_run.record.tagger or "a custom tagger"
        raise InputError(
            f"{init_run.folder}: `init` must be a run of {tagger}, but this is a run of {actual}"
        )
    options = (init.options if init else {}) | options
    if "radius" in get_option_names(tagger):
        if sample.radius is None:
            raise InputError(
                f"{sample.name}: does not state its jet radius, which {tagger} requires; "
                "pass `radius`"
            )
        options["radius"] = sample.radius
    return named_tagger(tagger, **options), None


def _fit_declared_inputs(
    data_settings: DataSettings, data: TrainingData, init_run: Run | None
) -> dict[str, Any]:
    """Return the options `extra_inputs` and `collections`, fitted to the training split."""
    declared = {name: getattr(data_settings, name) for name in OPTION_NAMES}
    inherited = (init_run.record.tagger_import or init_run.record).options if init_run else None
    if not any(declared.values()):
        return {}
    return fit_input_options(data.sample[data.splits.train], declared, inherited)


def _add_auxiliary_targets(
    tagger: Tagger, data_settings: DataSettings, data: TrainingData, init_run: Run | None
) -> Tagger:
    """Return `tagger` with the `auxiliary_targets`, fitted to the training split."""
    if not data_settings.auxiliary_targets:
        return replace(tagger, auxiliary_targets=())
    sample, previous = (
        data.sample[data.splits.train],
        init_run.record.auxiliary_targets if init_run else (),
    )
    data.task.validate_sample(sample, "the training jets", data.splits.train)
    targets = fit_auxiliary_targets(data_settings.auxiliary_targets, sample, data.task, previous)
    return attach_auxiliary_targets(tagger, targets, sample, data.task)


def _resolve_settings(
    stated: dict[str, Any], tagger: Tagger, existing: Record | None, has_optimizer: bool
) -> Settings:
    """Complete the `stated` settings with the defaults of `tagger` and of the devices."""
    previous = existing and existing.training
    names = ["epochs", "batch_size", "patience", "learning_rate"]
    if not has_optimizer:
        names += ["schedule", "weight_decay"]
    defaults = {name: getattr(tagger, name) for name in names} | {"augment": "none"}
    if previous and previous.augment is None:  # before 0.3.0, built-in taggers had other defaults
        defaults = {name: getattr(previous, name) for name in names}
    # A run retains its precision when it resumes on other devices.
    defaults["bfloat16"] = (
        previous.bfloat16 if previous else tagger.bfloat16 and _has_bfloat16_gpu()
    )
    if stated.get("optimizer") == "lion":  # its updates are signs, which are larger than Adam's
        defaults["learning_rate"] = tagger.learning_rate / 10
    if stated.get("decorrelate"):
        defaults["batch_size"] = max(tagger.batch_size, _DECORRELATION_BATCH_SIZE)
        defaults["decorrelate_strength"] = _DECORRELATION_STRENGTH
    settings = Settings.from_values(defaults | stated)
    if settings.decorrelate and settings.batch_size > _MAX_DECORRELATION_BATCH_SIZE:
        raise InputError(
            f"`decorrelate` needs `batch_size` of at most {_MAX_DECORRELATION_BATCH_SIZE}, got "
            f"{settings.batch_size}"
        )
    return settings


def _has_bfloat16_gpu() -> bool:
    """Return whether every device is an NVIDIA GPU with bfloat16 tensor cores: Ampere or later."""
    capabilities = (str(getattr(x, "compute_capability", "")) for x in jax.devices())
    majors = [capability.partition(".")[0] for capability in capabilities]
    return all(major.isdigit() and int(major) >= 8 for major in majors)


def _build_record(
    config: TrainingConfig, data: TrainingData, tagger_import: TaggerImport | None
) -> Record:
    """Build the record that identifies the run, with reference outputs for any custom code."""
    sample, outputs = data.sample, probe_custom_code(config, data)
    column_digest = None
    has_inputs = "extra_inputs" in config.tagger.options  # they may read any column
    targets = config.tagger.auxiliary_targets
    if outputs or has_inputs or targets or config.settings.decorrelate or not data.task.classes:
        columns = sample.per_jet.items()
        column_digest = compute_digest(
            *(x for key, y in columns for x in (key.encode(), y.tobytes()))
        )
    split_sizes = np.array([len(rows) for rows in data.splits])
    return Record(
        FORMAT_VERSION,
        config.tagger.name,
        config.tagger.options,
        sample.radius,
        config.settings,
        data=compute_digest(sample.digest().encode(), split_sizes.tobytes()),
        task=data.task,
        columns=column_digest,
        init=config.init_run.hash_weights() if config.init_run else None,
        code=outputs,
        tagger_import=tagger_import,
        auxiliary_targets=targets,
    )


def _validate_finished_run(run: Run, sample: Sample) -> Run:
    """Load the run's tagger, which verifies its files and its code, and return the run."""
    if run.tagger and run.definition and run.record.format_version == 1:
        run.check_on_test_jets(sample)
    return run
