"""The file names and JSON records of a run directory."""

from typing import Any

import msgspec

from jetjax.settings import Settings
from jetjax.taggers.domain import Domain
from jetjax.taggers.importing import TaggerImport
from jetjax.taggers.probes import ReferenceOutputs
from jetjax.tasks import AnyTask, BinaryClassification
from jetjax.tasks.auxiliary import AuxiliaryTarget

FORMAT_VERSION = 2
# For a run that a reader of format 2 would misread: it has the settings that 0.3.0 added, any of
# `_FORMAT_3_OPTIONS`, or auxiliary targets.
MAX_FORMAT_VERSION = 3
_FORMAT_3_OPTIONS = "extra_inputs", "collections"

RECORD = "run.json"  # written first
PROVENANCE = "provenance.json"  # written last: a run that has it is finished
SETTINGS = "settings.toml"
CHECKPOINTS = "checkpoints"
WEIGHTS = f"{CHECKPOINTS}/best"
SCALING = "scaling.json"
HISTORY = "history.json"
METRICS = "metrics.json"
TEST_SCORES = "test_scores.parquet"
TRAINING_JET_INDEX = "seen.parquet"
AVERAGE_IMAGES = "average_images.json"
PROBE_JETS = "probe.parquet"
REFERENCE_OUTPUTS = "probe.json"


class Record(msgspec.Struct):
    """Everything that determines a run. A repeated command resumes it only if these are equal.

    Attributes:
        tagger: the name of a built-in tagger, or None for a custom one.
        training: None for weights that `train` did not produce.
        data: a hash of the jets, labels, weights, ids and splits.
        columns: a hash of the per-jet columns, if the target or custom code may read them.
        init: a hash of the initial weights, if they came from another run.
        code: reference outputs of custom features, net, loss and optimizer, before training.
        calibrated: a hash of the weights and jets from which the working points were computed.
        weights: a hash of the weights that `save_run` received.
        tagger_import: how the user named a custom tagger. It is never imported because of this.
        auxiliary_targets: what the tagger learns beside `task`.
    """

    format_version: int
    tagger: str | None
    options: dict[str, Any]
    radius: float | None
    training: Settings | None = None
    data: str | None = None
    task: AnyTask = BinaryClassification()
    columns: str | None = None
    init: str | None = None
    code: ReferenceOutputs = {}
    calibrated: str | None = None
    weights: str | None = None
    tagger_import: TaggerImport | None = None
    auxiliary_targets: tuple[AuxiliaryTarget, ...] = ()

    def __post_init__(self) -> None:
        options = (self.tagger_import or self).options
        has_new_settings = self.training and self.training.augment is not None
        if has_new_settings or self.auxiliary_targets or any(map(options.get, _FORMAT_3_OPTIONS)):
            self.format_version = MAX_FORMAT_VERSION


class Provenance(msgspec.Struct):
    """The summary of a finished run.

    Attributes:
        data: the name of the training sample, or the source of imported weights.
        parameters: the number of trainable parameters.
        versions: the versions of the packages that wrote the run.
        jets: the jet count of each split.
        domain: the domain of validity.
        checksums: the SHA-256 of each file that `Run` reads.
    """

    data: str
    parameters: int
    versions: dict[str, str]
    jets: dict[str, int]
    domain: Domain = Domain()
    checksums: dict[str, str] = {}


class Epoch(msgspec.Struct, omit_defaults=True):
    """One entry of the training history. A value that was not measured is None.

    Attributes:
        seconds: the duration of training and validation.
        learning_rate: at the epoch's last step; None with a custom optimizer.
        jets_per_second: the training throughput, without validation.
        validation_auc: of a classification.
        validation_resolution, validation_spread: of a regression, as for the test metrics.
    """

    epoch: int
    train_loss: float
    validation_loss: float
    seconds: float
    learning_rate: float | None = None
    jets_per_second: float | None = None
    validation_auc: float | None = None
    validation_resolution: float | None = None
    validation_spread: float | None = None

    def to_metrics(self) -> dict[str, float]:
        """Return the measured values by name."""
        return msgspec.to_builtins(self)


def find_best_epoch(history: list[Epoch]) -> Epoch:
    """Return the epoch with the lowest validation loss."""
    return min(history, key=lambda epoch: epoch.validation_loss)
