"""The training loop: epochs with checkpoints, until the validation loss stops falling."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import msgspec
import numpy as np

from jetjax._runtime import hosts
from jetjax._runtime.progress import ProgressBar, log, show_progress
from jetjax.errors import InputError
from jetjax.runs.checkpoints import Checkpoints
from jetjax.runs.record import Epoch, find_best_epoch
from jetjax.settings import Settings
from jetjax.training.batches import BatchLoader
from jetjax.training.dispatch import Dispatcher
from jetjax.training.steps import TrainState, Weights

MAX_CHECKPOINT_INTERVAL_SECONDS = 300.0  # within an epoch
MIN_CHECKPOINT_INTERVAL_SECONDS = 5.0  # between epochs, which may be faster than a checkpoint


class Progress(msgspec.Struct, frozen=True):
    """The finished epochs, and the steps, summed loss and duration of the current one so far."""

    history: list[Epoch] = []
    step_count: int = 0
    summed_loss: float = 0.0
    seconds: float = 0.0


class LoopState(NamedTuple):
    """The content of a checkpoint. With the seed, it determines the rest of the training."""

    train_state: TrainState
    best_weights: Weights
    progress: Progress


class SplitLoader(NamedTuple):
    """A split's batches, and a function that raises if given rows have a non-finite feature."""

    name: str
    batches: BatchLoader
    jet_count: int
    validate_rows: Callable[[np.ndarray], None]


@dataclass(frozen=True)
class Trainer:
    """The constants of a training loop.

    Attributes:
        compute_metrics: maps the validation logits and the step to further fields of `Epoch`.
    """

    dispatcher: Dispatcher
    train: SplitLoader
    validation: SplitLoader
    compute_metrics: Callable[[np.ndarray, int], dict[str, float]]
    settings: Settings
    checkpoints: Checkpoints

    def restore_state(self, initial: TrainState) -> LoopState:
        """Return the state of the latest checkpoint, or else `initial`, on every device."""
        leaves, structure = jax.tree.flatten(initial)
        # pmap does not verify that replicated values are equal.
        leaves = hosts.broadcast_from_primary(partial(jax.device_get, leaves))
        state = jax.tree.unflatten(structure, leaves)
        best_weights, metadata = state.weights, dict[str, Any]()
        if saved := self.checkpoints.restore(like=(state, best_weights)):
            (state, best_weights), metadata = saved
            log.info("Resuming from step %d", state.step)
            if "step_count" not in metadata:  # 0.2.0 had another batch order: restart the epoch
                metadata = {"history": metadata["history"]}
        progress = msgspec.convert(metadata, Progress)
        return LoopState(self.dispatcher.replicate_state(state), best_weights, progress)

    def iterate_epochs(self, state: LoopState) -> Iterator[LoopState]:
        """Train from `state` to the end, and yield the state after each epoch."""
        due_time = 0.0
        with (
            show_progress("Training", len(self.train.batches)) as bar,
            hosts.defer_sigterm() as sigterm,
        ):
            while not self._is_finished(state.progress.history):
                state = self._validate_epoch(self._train_epoch(state, bar, sigterm), sigterm)
                is_due = any(hosts.gather_results(lambda: time.monotonic() >= due_time))  # noqa: B023
                if is_due or self._is_finished(state.progress.history):
                    self._save_checkpoint(state)
                    due_time = time.monotonic() + MIN_CHECKPOINT_INTERVAL_SECONDS
                yield state

    def _is_finished(self, history: list[Epoch]) -> bool:
        stale_count = len(history) - find_best_epoch(history).epoch if history else 0
        return len(history) >= self.settings.epochs or stale_count >= self.settings.patience

    def _train_epoch(
        self, state: LoopState, bar: ProgressBar, sigterm: threading.Event
    ) -> LoopState:
        train_state = state.train_state
        history, step_count, summed_loss, seconds = msgspec.structs.astuple(state.progress)
        suffix = f", validation loss {history[-1].validation_loss:.4f}" if history else ""
        bar.restart(f"Epoch {len(history) + 1}{suffix}", step_count)
        save_time = time.perf_counter()
        start_time = save_time - seconds
        dispatches = self.train.batches.iterate(self.settings.seed, len(history), step_count)
        pending: list[tuple[Any, Any]] = []
        for batches, count in self.dispatcher.prefetch_batches(dispatches):
            is_overdue = time.perf_counter() - save_time > MAX_CHECKPOINT_INTERVAL_SECONDS
            flags = self.dispatcher.start_poll(is_overdue, sigterm.is_set())
            train_state, loss = self.dispatcher.train(train_state, batches, count)
            pending.append((loss, batches.rows))
            step_count += count
            bar.advance(count)
            is_due, must_exit = np.asarray(flags)
            is_last = step_count == len(self.train.batches)
            must_wait = is_due or must_exit or is_last
            # The devices run the latest dispatch while the host waits for the one before it.
            while len(pending) > (0 if must_wait else 1):
                summed_loss += self._fetch_loss(*pending.pop(0), self.train, len(history) + 1)
            if must_wait:
                progress = Progress(
                    history, step_count, summed_loss, time.perf_counter() - start_time
                )
                state = LoopState(train_state, state.best_weights, progress)
            if must_exit:
                self._save_and_exit(state, sigterm)
            if is_due and not is_last:
                self._save_checkpoint(state)
                save_time = time.perf_counter()
        return state

    def _validate_epoch(self, state: LoopState, sigterm: threading.Event) -> LoopState:
        train_state, best_weights, progress = state
        start_time, number, results = time.perf_counter(), len(progress.history) + 1, []
        dispatches = self.validation.batches.iterate(self.settings.split_seed)
        for batches, count in self.dispatcher.prefetch_batches(dispatches):
            flags = self.dispatcher.start_poll(False, sigterm.is_set())
            results.append((self.dispatcher.evaluate(train_state.weights, batches, count), count))
            jax.block_until_ready(results[-2:-1])  # bounds the queue, and the delay of SIGTERM
            if np.asarray(flags)[1]:
                self._save_and_exit(state, sigterm)
        parts = [jax.tree.map(lambda x, n=count: np.asarray(x)[:n], x) for x, count in results]
        losses, logits, rows = jax.tree.map(lambda *x: np.concatenate(x), *parts)
        suspect_rows = rows[~np.isfinite(losses)][:1]
        summed_loss = self._fetch_loss(
            losses.sum(dtype=float), suspect_rows, self.validation, number
        )
        order = np.argsort(rows, axis=None)[-self.validation.jet_count :]  # padding rows are -1
        logits = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[order], logits)
        epoch = Epoch(
            number,
            progress.summed_loss / self.train.jet_count,
            summed_loss / self.validation.jet_count,
            jets_per_second=self.train.jet_count / progress.seconds,
            **self.compute_metrics(logits, int(train_state.step)),
            seconds=progress.seconds + time.perf_counter() - start_time,
        )
        history = [*progress.history, epoch]
        if find_best_epoch(history) is epoch:
            best_weights = train_state.weights
        return LoopState(train_state, best_weights, Progress(history))

    def _fetch_loss(self, device_loss: Any, rows: Any, split: SplitLoader, epoch: int) -> float:
        """Wait for the loss of the `rows` of `split`, and raise unless it is finite."""
        loss = float(device_loss)
        if not np.isfinite(loss):
            self._raise_divergence(
                f"the {split.name} loss became {loss} in epoch {epoch}", split, rows
            )
        return loss

    def _save_checkpoint(self, state: LoopState) -> None:
        train_state, best_weights, progress = state
        step = int(train_state.step)
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(train_state.weights)):
            self._raise_divergence(f"the weights are not finite at step {step}", self.train, [])
        self.checkpoints.save(step, (train_state, best_weights), msgspec.to_builtins(progress))

    def _save_and_exit(self, state: LoopState, sigterm: threading.Event) -> NoReturn:
        sigterm.set()
        self._save_checkpoint(state)
        message = "Stopped by SIGTERM at step %d; repeat the command to resume"
        log.warning(message, state.train_state.step)
        raise SystemExit(128 + signal.SIGTERM)

    def _raise_divergence(self, symptom: str, split: SplitLoader, rows: Any) -> NoReturn:
        rows = np.setdiff1d(np.asarray(rows, int), -1)
        cause = "every feature is finite, so the learning rate is too high or the loss is singular"
        try:
            hosts.gather_results(lambda: split.validate_rows(rows) if len(rows) else None)
        except InputError as error:
            cause = str(error)
        latest = self.checkpoints.find_latest()
        hint = f"; the last good checkpoint is {latest}" if latest else ""
        raise InputError(f"{symptom}: {cause}{hint}")
