"""Fitting a model to the training split: its inputs, algorithm and loop, composed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

from jetjax._runtime import hosts
from jetjax._runtime.progress import log
from jetjax.augment import NAMED_AUGMENTATIONS, Augmentation, compose_augmentations
from jetjax.data.sample import Sample
from jetjax.inputs.labelling import log_signal
from jetjax.runs.record import find_best_epoch
from jetjax.runs.run import Run
from jetjax.runs.writing import RunWriter
from jetjax.settings import Settings
from jetjax.taggers import Tagger, preprocessing
from jetjax.taggers.auxiliary_models import read_step_inputs
from jetjax.taggers.model import Model, Scaling
from jetjax.tasks import Task
from jetjax.training import fine_tuning
from jetjax.training.batches import BatchLoader, get_steps_per_dispatch
from jetjax.training.dispatch import Dispatcher
from jetjax.training.loop import SplitLoader, Trainer
from jetjax.training.losses import (
    BatchLoss,
    add_auxiliary_losses,
    add_decorrelation_penalty,
    get_task_loss,
)
from jetjax.training.optimizers import add_schedule_and_weight_decay, create_relative_schedule
from jetjax.training.steps import build_algorithm
from jetjax.training.training_data import TrainingData

Callback = Callable[[dict[str, float]], object]


class TrainingConfig(NamedTuple):
    """Everything other than the data that determines a training run.

    Attributes:
        tagger: its `name` is None if it is a custom one.
        optimizer, loss: custom ones, or None for the tagger's optimizer and the task's loss.
        init_run: the run that provides the initial weights, if any.
    """

    tagger: Tagger
    settings: Settings
    optimizer: optax.GradientTransformation | None
    loss: BatchLoss | None
    init_run: Run | None

    def get_optimizer(self) -> optax.GradientTransformation:
        """Return the optimizer without the schedule and weight decay of `settings`."""
        return self.optimizer or self.tagger.optimizer(self.settings.learning_rate)

    def get_augmentation(self) -> Augmentation | None:
        """Return the augmentations that `settings` names, followed by the tagger's."""
        named = [NAMED_AUGMENTATIONS[name] for name in self.settings.augmentation_names]
        custom = [self.tagger.augment] if self.tagger.augment else []
        return compose_augmentations(*named, *custom) if named else self.tagger.augment


def fit_model(
    config: TrainingConfig, data: TrainingData, writer: RunWriter, callbacks: Sequence[Callback]
) -> Model:
    """Train a model, or resume its checkpoint, and return it with its best weights."""
    model, trainable, features = _initialize_model(config, data)
    log_signal(data.task)
    trainer, initial_state = _build_trainer(config, data, trainable, features, writer)
    state = trainer.restore_state(initial_state)
    with writer.open_history(state.progress.history) as append_epoch:
        for state in trainer.iterate_epochs(state):  # noqa: B020
            epoch = state.progress.history[-1]
            append_epoch(epoch)
            for callback in callbacks if hosts.is_primary() else ():
                callback(epoch.to_metrics())
    history = state.progress.history
    log.info("Keeping epoch %d of %d", find_best_epoch(history).epoch, len(history))
    nnx.update(trainable, *jax.tree.map(np.asarray, state.best_weights))
    return fine_tuning.replace_head(model, trainable) if config.settings.freeze else model


def _initialize_model(config: TrainingConfig, data: TrainingData) -> tuple[Model, Model, list[Any]]:
    """Return the model, its trainable part, and that part's precomputed features for two splits."""
    tagger, settings, _, _, init_run = config
    sample, splits, task, reuses_output_layer = data
    initialize = Model.initialize_compiled if tagger.name else Model

    def precompute_splits(function: Any) -> list[Any]:
        if any(target.is_per_constituent for target in tagger.auxiliary_targets):
            return [None, None]  # their labels are computed from each batch's jets
        rows = np.union1d(splits.train, splits.validation)
        values = preprocessing.precompute_features(function, sample, rows, settings.freeze)
        train, validation = (
            jax.tree.map(lambda x, split=split: x[np.searchsorted(rows, split)], values)
            for split in splits[:2]
        )
        return [train, validation]

    if init_run:
        model = initialize(tagger, init_run.tagger.model.scaling, settings.seed, task)
        fine_tuning.copy_weights(
            model, init_run.tagger.model, init_run.folder, skip_output_layer=not reuses_output_layer
        )
        trainable = fine_tuning.build_head_model(model) if settings.freeze else model
        return model, trainable, precompute_splits(trainable.features)
    features = precompute_splits(tagger.features)
    scaling: Scaling = ()
    if tagger.standardize:
        scaling = preprocessing.fit_scaling(tagger.features, sample, splits.train, features[0])
    model = initialize(tagger, scaling, settings.seed, task)
    return model, model, features


def _build_trainer(
    config: TrainingConfig, data: TrainingData, model: Model, features: list[Any], writer: RunWriter
) -> tuple[Trainer, Any]:
    settings, augment = config.settings, config.get_augmentation()
    sample, splits, task, _ = data
    batch_size = min(settings.batch_size, len(splits.train))
    loss = config.loss or get_task_loss(task)
    if settings.decorrelate:
        strength = settings.decorrelate_strength or 0
        loss = add_decorrelation_penalty(loss, task.background, settings.decorrelate, strength)
    loss = add_auxiliary_losses(loss, config.tagger.auxiliary_targets)

    def build_loader(name: str, rows: np.ndarray, precomputed: Any, prepare: Any) -> SplitLoader:
        split, function = sample[rows], lambda jets: read_step_inputs(model, prepare(jets))
        batches = BatchLoader(
            preprocessing.select_used_fields(function, split) if precomputed is None else split,
            batch_size,
            labels=loss.build_labels(task, split),
            weights=task.compute_loss_weights(split).astype(np.float32),
            features=precomputed,
            device_count=jax.device_count(),
            steps_per_dispatch=get_steps_per_dispatch(batch_size, precomputed is not None),
        )
        validate = partial(preprocessing.validate_features, model.features, sample)
        return SplitLoader(name, batches, len(rows), lambda indices: validate(rows[indices]))

    if augment:
        train = build_loader(
            "training", splits.train, None, lambda x: augment(x, jax.random.key(0))
        )
    else:
        train = build_loader("training", splits.train, features[0], lambda x: x)
    validation = build_loader("validation", splits.validation, features[1], lambda x: x)
    algorithm = build_algorithm(
        model,
        add_schedule_and_weight_decay(config.get_optimizer(), settings, len(train.batches)),
        batch_size,
        loss,
        seed=settings.seed,
        augment=augment,
        freeze_statistics=bool(config.init_run),
        bfloat16=settings.bfloat16,
    )
    compute_metrics = _build_metrics(config, task, sample[splits.validation], len(train.batches))
    trainer = Trainer(
        Dispatcher(algorithm), train, validation, compute_metrics, settings, writer.checkpoints
    )
    return trainer, algorithm.init()


def _build_metrics(
    config: TrainingConfig, task: Task, validation: Sample, steps_per_epoch: int
) -> Callable[[np.ndarray, int], dict[str, float]]:
    """Return the function from an epoch's validation logits and last step to its metrics."""
    table = validation.columns() | {"fingerprint": validation.fingerprints}
    schedule = create_relative_schedule(config.settings, steps_per_epoch)
    get_factor = jax.jit(schedule) if schedule else lambda _: 1.0

    def compute_metrics(logits: np.ndarray, step_count: int) -> dict[str, float]:
        values = task.evaluate_table(table | task.columns(logits)).point_estimates
        names = values.keys() & {"auc", "resolution", "spread"}
        metrics = {f"validation_{name}": float(values[name]) for name in names}
        if not config.optimizer:
            factor = float(get_factor(step_count - 1))
            metrics["learning_rate"] = config.settings.learning_rate * factor
        return metrics

    return compute_metrics
