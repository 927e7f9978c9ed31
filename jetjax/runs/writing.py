"""Writing a run. It is marked as finished only after its files have been read back."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jetjax._runtime import hosts
from jetjax._runtime.files import (
    check_output_is_new,
    compute_checksum,
    find_mismatch,
    get_versions,
    read_json,
    replace_atomically,
    wait_for_file,
    write_json,
)
from jetjax._runtime.locks import DirectoryLock, lock_directory
from jetjax._runtime.progress import log
from jetjax.data.columns import Columns
from jetjax.data.deduplication import JetIndex
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.io import store
from jetjax.runs import checkpoints, format_1
from jetjax.runs import record as layout
from jetjax.runs.record import Epoch, Provenance, Record
from jetjax.runs.run import Run, is_finished, read_columns, read_record
from jetjax.taggers import probes
from jetjax.taggers.trained import TrainedTagger

_TENSORBOARD_TAGS = {"train_loss": "loss/train", "validation_loss": "loss/validation"}


def read_existing_record(directory: Path) -> Record | None:
    """Return the record of the run in `directory`, or None if it is empty. Raise on other files."""
    if (directory / layout.RECORD).is_file():
        return read_record(directory)
    check_output_is_new(directory)
    return None


def _check_same_record(directory: Path, requested: Record) -> None:
    """Raise `InputError` if `directory` holds anything but the run of `requested`."""
    stored = read_existing_record(directory)
    if stored is None:
        return
    if stored.format_version == 1:
        requested = format_1.mask_unrecorded_fields(requested, stored)
    hint = "choose a new output or remove it"
    # Custom code is identified by its reference outputs, whatever its import name.
    uncompared = {"code": stored.code, "tagger_import": stored.tagger_import}
    if mismatch := find_mismatch(stored, msgspec.structs.replace(requested, **uncompared)):
        if mismatch.key in ("epochs", "patience") and is_finished(directory):
            hint = "to train it further, give it as `init`, with a new output"
        raise InputError(f"{directory}: holds a run with {mismatch}; {hint}")
    # Reference outputs are compared within a tolerance.
    unmatched = requested.code.keys() ^ stored.code.keys()
    if "net" in stored.code:  # 0.2.0 recorded that for "model", with other dropout masks
        unmatched -= {"net", "model"}
    changed = min(unmatched, default=None)
    changed = changed or probes.find_first_mismatch(requested.code, stored.code)
    if changed:
        raise InputError(f"{directory}: holds a run with other code ({changed}); {hint}")


def has_finished_run(directory: Path, record: Record) -> bool:
    """Return whether `directory` holds the finished run of `record`. Raise on any other result."""

    def inspect_directory() -> bool:
        _check_same_record(directory, record)
        return is_finished(directory)

    if not hosts.broadcast_from_primary(inspect_directory):
        return False
    log.info("%s holds this run already; nothing to do", directory)
    wait_for_file(directory / layout.PROVENANCE)
    return True


class RunWriter:
    """Writes the files of a run. Every process makes the same calls, and only process 0 writes.

    Args:
        lock: the lock on `directory` in process 0, and None in the others.
    """

    def __init__(self, directory: Path, lock: DirectoryLock | None) -> None:
        self.checkpoints = checkpoints.Checkpoints(directory / layout.CHECKPOINTS, lock)
        self._directory = directory
        self._lock = lock
        self._written_names = {layout.RECORD}

    def write_settings(self, text: str) -> None:
        """Write the TOML settings that repeat the run."""
        if self._lock:
            with replace_atomically(self._directory / layout.SETTINGS, self._lock) as path:
                path.write_text(text, encoding="utf-8")

    def write_history(self, history: list[Epoch]) -> None:
        """Write the history of a finished training."""
        with self.open_history(history):
            pass

    @contextmanager
    def open_history(self, completed: list[Epoch]) -> Iterator[Callable[[Epoch], None]]:
        """Write the `completed` epochs, and yield a function that appends another."""
        history = list(completed)

        def append_epoch(epoch: Epoch) -> None:
            history.append(epoch)
            self._write_json(layout.HISTORY, history)
            log_epoch(epoch)

        self._write_json(layout.HISTORY, history)
        with self._open_tensorboard() as log_epoch:
            for epoch in history:
                log_epoch(epoch)
            yield append_epoch

    def write_test_results(
        self, scores: Columns, metrics: dict[str, Any], images: np.ndarray | None
    ) -> None:
        """Write the scores, metrics and any average images of the test jets."""
        self._write_table(layout.TEST_SCORES, scores)
        self._write_json(layout.METRICS, metrics)
        if images is not None:
            self._write_json(layout.AVERAGE_IMAGES, images.tolist())

    def write_probe(self, tagger: TrainedTagger, sample: Sample) -> None:
        """Write a few jets of `sample`, and the tagger's features and scores for them."""
        probe = sample[probes.select_probe_rows(sample)].in_memory()
        outputs = probes.record_features(tagger.features, probe) | probes.record_scores(
            tagger, probe
        )
        self._write_json(layout.REFERENCE_OUTPUTS, outputs)
        if self._lock:
            with replace_atomically(self._directory / layout.PROBE_JETS, self._lock) as path:
                store.write_shard(path, probe)
            self._written_names.add(layout.PROBE_JETS)

    def finish_run(
        self, tagger: TrainedTagger, data_name: str, jet_counts: dict[str, int], seen: JetIndex
    ) -> None:
        """Write the weights and the index of training jets, verify all files, and finish."""

        def write_final_files() -> None:
            model = tagger.model
            weights = model.get_weights()
            checkpoints.save_checkpoint(self._directory / layout.WEIGHTS, weights, lock=self._lock)
            self._written_names.add(f"{layout.WEIGHTS}/{checkpoints.CHECKSUMS}")
            self._write_json(layout.SCALING, model.scaling)
            self._write_table(layout.TRAINING_JET_INDEX, seen.to_columns())
            self._verify_readable(weights)
            provenance = Provenance(
                data_name,
                model.count_parameters(),
                get_versions("jax", "flax", "optax"),
                jet_counts,
                tagger.domain,
                {
                    name: compute_checksum(self._directory / name)
                    for name in sorted(self._written_names)
                },
            )
            write_json(self._directory / layout.PROVENANCE, provenance, self._lock)

        hosts.broadcast_from_primary(write_final_files)

    def _verify_readable(self, weights: checkpoints.Arrays) -> None:
        loaded, _ = checkpoints.load_checkpoint(self._directory / layout.WEIGHTS)
        if not all(np.array_equal(loaded.get(name, ()), weights[name]) for name in weights):
            raise OSError(f"{self._directory}: the weights read back differ from those written")
        for name in self._written_names:
            path = self._directory / name
            if path.suffix == ".json":
                read_json(path, object)
            elif name == layout.PROBE_JETS:
                store.read_shard(path).flat()
            else:
                read_columns(path)

    def _write_json(self, name: str, record: object) -> None:
        if self._lock:
            write_json(self._directory / name, record, self._lock)
            self._written_names.add(name)

    def _write_table(self, name: str, columns: Columns) -> None:
        if self._lock:
            with (
                replace_atomically(self._directory / name, self._lock) as path,
                path.open("wb") as file,
            ):
                pq.write_table(pa.table(columns), file)
            self._written_names.add(name)

    @contextmanager
    def _open_tensorboard(self) -> Iterator[Callable[[Epoch], None]]:
        """Yield a function that logs an epoch's metrics, if tensorboardX is installed."""
        if not (self._lock and find_spec("tensorboardX")):
            yield lambda epoch: None
            return
        from tensorboardX import SummaryWriter

        def log_epoch(epoch: Epoch) -> None:
            for name, value in epoch.to_metrics().items():
                if name != "epoch":
                    writer.add_scalar(_TENSORBOARD_TAGS.get(name, name), value, epoch.epoch)

        # Start afresh: after a kill, the logged epochs may differ from the checkpointed ones.
        log_directory = self._directory.absolute() / "tensorboard"
        self._lock.check_held()
        shutil.rmtree(log_directory, ignore_errors=True)
        with SummaryWriter(str(log_directory), flush_secs=10) as writer:
            yield log_epoch


@contextmanager
def open_run_writer(directory: Path, record: Record) -> Iterator[RunWriter]:
    """Lock a new or unfinished run. An `InputError` before the first checkpoint leaves no files."""
    lock: DirectoryLock | None = None

    def start_run() -> None:
        nonlocal lock
        lock = stack.enter_context(lock_directory(directory, directory))
        _check_same_record(directory, record)
        write_json(directory / layout.RECORD, record, lock)

    with ExitStack() as stack:
        hosts.broadcast_from_primary(start_run)
        writer = RunWriter(directory, lock)
        try:
            yield writer
        except InputError:
            if lock and not writer.checkpoints.find_latest():
                lock.clear_directory()
            raise
    wait_for_file(directory / layout.PROVENANCE)


def write_imported_run(out: Path, record: Record, tagger: TrainedTagger, source: str) -> Run:
    """Write a run for weights that were trained elsewhere and read from the file `source`."""
    if not has_finished_run(out, record):
        with open_run_writer(out, record) as writer:
            writer.write_history([])
            writer.finish_run(tagger, f"imported from {source}", {}, JetIndex())
    return Run(out)
