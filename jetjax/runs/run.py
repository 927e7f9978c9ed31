"""Reading a finished run."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jetjax._runtime.files import (
    PathLike,
    get_versions,
    read_format_version,
    read_json,
    verify_checksum,
)
from jetjax.data.columns import Columns
from jetjax.data.deduplication import JetIndex
from jetjax.data.hashing import compute_digest
from jetjax.data.sample import Sample
from jetjax.errors import InputError, prefix_errors
from jetjax.io import store
from jetjax.io.arrow import convert_arrow_table
from jetjax.pretrained import published
from jetjax.runs import checkpoints, format_1
from jetjax.runs import record as layout
from jetjax.runs.record import Epoch, Provenance, Record
from jetjax.taggers import Tagger, named_tagger, probes
from jetjax.taggers.importing import import_tagger
from jetjax.taggers.model import Model, Scaling
from jetjax.taggers.trained import TrainedTagger


@dataclass(repr=False)
class Run(os.PathLike):
    """A finished training run. It is path-like, so it can be passed wherever a run's path is.

    Args:
        folder: the run directory.
        definition: the `Tagger` of a run with custom features or net, since a run stores no code.
    """

    folder: Path
    definition: Tagger | None = None

    def __post_init__(self) -> None:
        self.folder = Path(self.folder)
        self.record = read_record(self.folder)
        if not is_finished(self.folder):
            raise InputError(f"{self.folder}: is unfinished; repeat its command to resume")
        self.provenance = read_json(self.folder / layout.PROVENANCE, Provenance)
        self._verify_file(layout.RECORD)
        self.task = self.record.task
        self.classes = self.task.classes
        if self.record.format_version == 1:
            test_scores = self.test_scores if self.record.training else None
            self.provenance.domain = format_1.infer_domain(self.record, test_scores)

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value}" for name, value in self.record.options.items())
        lines = [
            f"<Run {str(self.folder)!r}: {self.record.tagger or 'custom tagger'}{options}",
            f" from {self.provenance.data}: {self.provenance.domain}",
        ]
        if self.has_test_jets:
            epochs = f" {len(self.history)} epochs;" if self.history else ""
            lines.append(f"{epochs} test {self.task.format_summary(self.metrics)}")
        return "\n".join(lines) + ">"

    @property
    def has_test_jets(self) -> bool:
        if self.record.format_version == 1:
            return self.record.training is not None
        return layout.TEST_SCORES in self.provenance.checksums

    @cached_property
    def probe(self) -> Sample | None:
        """The few stored jets on which changed code is detected, or None if the run has none."""
        if layout.PROBE_JETS not in self.provenance.checksums:
            return None
        return store.read_shard(self._verify_file(layout.PROBE_JETS))

    @cached_property
    def history(self) -> list[Epoch]:
        """The losses, validation metric, learning rate, throughput and duration of each epoch."""
        return read_json(self._verify_file(layout.HISTORY), list[Epoch])

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The task's metrics on the test jets, with their uncertainties."""
        return read_json(self._verify_test_file(layout.METRICS), dict[str, Any])

    @cached_property
    def test_scores(self) -> Columns:
        """The columns that `predict` writes, and a `fingerprint` column, for the test jets."""
        return read_columns(self._verify_test_file(layout.TEST_SCORES))

    @cached_property
    def average_images(self) -> np.ndarray | None:
        """The mean test image of each class for an image tagger, and None for any other."""
        path = self._verify_file(layout.AVERAGE_IMAGES)
        return np.array(read_json(path, list)) if path.exists() else None

    @cached_property
    def seen(self) -> JetIndex:
        """The index of the training and validation jets of this run and of any `init` run."""
        return JetIndex.from_columns(read_columns(self._verify_file(layout.TRAINING_JET_INDEX)))

    def has_seen(self, fingerprints: np.ndarray) -> np.ndarray:
        """Test whether jets were in the training or validation split, by exact fingerprint.

        Args:
            fingerprints: shape (jet_count,), as `Sample.fingerprints` gives.

        Returns:
            A boolean array of shape (jet_count,).
        """
        return np.isin(fingerprints, self.seen.fingerprint) & (fingerprints != 0)

    def get_tagger_definition(self) -> Tagger:
        """Return `definition`, or else the built-in tagger that the record names."""
        if self.definition is not None:
            return self.definition
        if self.record.tagger is None:
            recorded = self.record.tagger_import
            hint = f"`tagger={recorded.name!r}`, if you trust that code" if recorded else ""
            raise InputError(
                f"{self.folder}: has a custom tagger, and a run stores no code; "
                f"pass the same Tagger as {hint or '`tagger=MODULE:NAME`, or as an object'}"
            )
        return named_tagger(self.record.tagger, **self.record.options)

    @cached_property
    def tagger(self) -> TrainedTagger:
        """The trained tagger, with the weights of the best epoch."""
        self._verify_file(f"{layout.WEIGHTS}/{checkpoints.CHECKSUMS}")
        scaling = read_json(self._verify_file(layout.SCALING), Scaling)
        # A custom net's constructor may not be traceable.
        build_model = Model if self.definition else Model.create_abstract
        targets = self.record.auxiliary_targets
        definition = replace(self.get_tagger_definition(), auxiliary_targets=targets)
        model = build_model(definition, scaling, task=self.task.training_task)
        weights, _ = checkpoints.load_checkpoint(self.folder / layout.WEIGHTS)
        with prefix_errors(self.folder / layout.WEIGHTS):
            model.load_weights(weights)
        tagger = TrainedTagger(model, self.provenance.domain, self.task)
        # The weights are verified, so a built-in tagger can differ only in another release.
        is_other_release = self.provenance.versions["jetjax"] != get_versions()["jetjax"]
        if (self.definition or is_other_release) and self.probe:
            expected = read_json(
                self._verify_file(layout.REFERENCE_OUTPUTS), probes.ReferenceOutputs
            )
            tagger = self._verify_tagger(tagger, self.probe, expected)
        return tagger

    def hash_weights(self) -> str:
        """Return a hash of the model's variables."""
        return hash_weights(self.tagger.model)

    def check_on_test_jets(self, sample: Sample) -> bool:
        """Raise `InputError` if the tagger's code has changed, for a run without probe jets.

        Args:
            sample: jets that may include some of the run's test jets, whose scores are compared.

        Returns:
            Whether `sample` has any of the test jets, so that the check was made.
        """
        _, sample_rows, test_rows = np.intersect1d(
            sample.fingerprints, self.test_scores["fingerprint"], return_indices=True
        )
        if not len(sample_rows):
            return False
        selected = probes.select_probe_rows(sample[sample_rows])
        expected = format_1.get_reference_outputs(self.test_scores, test_rows[selected])
        self.tagger = self._verify_tagger(self.tagger, sample[sample_rows[selected]], expected)
        return True

    def _verify_tagger(
        self, tagger: TrainedTagger, probe: Sample, expected: probes.ReferenceOutputs
    ) -> TrainedTagger:
        with prefix_errors(self.folder):
            return probes.verify_tagger(tagger, probe, expected)

    def _verify_file(self, name: str) -> Path:
        return verify_checksum(self.folder / name, self.provenance.checksums.get(name))

    def _verify_test_file(self, name: str) -> Path:
        if not self.has_test_jets:
            raise InputError(f"{self.folder}: has no test jets of its own; give `data`")
        return self._verify_file(name)


class PublishedRun(Run):
    """A published model. It has no directory, and `folder` is its name."""

    def __post_init__(self) -> None:
        self.record, self.provenance, self.tagger = published.load_model(
            self.folder.name, self.definition
        )
        self.task = self.record.task
        self.classes = self.task.classes
        self.history = []
        self.seen = JetIndex()


def open_run(run: PathLike, tagger: Tagger | str | None = None) -> Run:
    """Open a run directory or a published model by name. Every command opens runs through this.

    `tagger` is the definition of a custom tagger, or the MODULE:NAME to import it from.
    """
    if isinstance(run, Run) and not tagger:
        return run
    is_published = published.is_published(Path(run))
    if isinstance(tagger, str):
        recorded = None if is_published else read_record(Path(run)).tagger_import
        tagger, _ = import_tagger(tagger, {}, recorded)
    return (PublishedRun if is_published else Run)(Path(run), tagger)


def hash_weights(model: Model) -> str:
    """Return a hash of the parameters and batch statistics of `model`."""
    weights = model.get_weights()
    return compute_digest(*(weights[name].tobytes() for name in sorted(weights)))


def is_finished(directory: Path) -> bool:
    """Return whether `directory` has the file that a run writes last."""
    return (directory / layout.PROVENANCE).is_file()


def read_record(directory: Path) -> Record:
    """Read a run's record, migrating it from an earlier format if necessary."""
    path = directory / layout.RECORD
    if not path.is_file():
        raise InputError(f"{directory}: is not a jetjax run, as it has no {layout.RECORD}")
    if read_format_version(path, layout.MAX_FORMAT_VERSION) > 1:
        return read_json(path, Record)
    try:
        return msgspec.convert(format_1.migrate_record(read_json(path, dict)), Record)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: is damaged: {error}") from error


def read_columns(path: Path) -> Columns:
    """Read a Parquet file of a run as NumPy arrays."""
    try:
        with path.open("rb") as file:
            return convert_arrow_table(pq.ParquetFile(file).read())
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: is missing or damaged") from error
