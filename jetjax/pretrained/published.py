"""The published ParticleNets (Qu, Li and Qian, arXiv:2202.03772), downloaded once and verified."""

import os
from pathlib import Path

import platformdirs

from jetjax._runtime.files import compute_checksum, get_versions
from jetjax.errors import InputError, prefix_errors
from jetjax.pretrained.weaver import (
    JETCLASS_CLASSES,
    JETCLASS_RADIUS,
    build_trained_tagger,
    make_classification_task,
    read_weights,
)
from jetjax.runs.record import FORMAT_VERSION, Provenance, Record
from jetjax.taggers import Tagger, named_tagger
from jetjax.taggers.domain import Domain
from jetjax.taggers.trained import TrainedTagger

BASE_URL = (
    "https://raw.githubusercontent.com/jet-universe/particle_transformer/"
    "2925bdb249e8ef78560cc2b9b651eda3615da8c7/models/"
)
SHA256 = {
    "particlenet-kin": "73aff244c657db0f7b62abe9ad13ec007c17cf10057ff1ad54c320f3bd4a4f26",
    "particlenet-kinpid": "f56876afb26a7f0782407fc4fde2502ac23656b47a970ad912e58502a0b8839b",
    "particlenet-full": "375b81543769f4a0bd2de9818c5885a04c735b5462a64dcadc2a088edaf3d1d2",
}
_DIRECTORY_VARIABLE = "JETJAX_MODELS"
_DOMAIN = Domain(JETCLASS_RADIUS, (500.0, 1000.0))


def is_published(path: Path) -> bool:
    """Return whether `path` names a published model. An existing path takes precedence."""
    return path.name in SHA256 and path.parent.resolve() == Path.cwd() and not path.exists()


def load_model(name: str, custom: Tagger | None) -> tuple[Record, Provenance, TrainedTagger]:
    """Return the contents of a run for the model `name`, with the definition `custom` if given."""
    inputs = name.removeprefix("particlenet-")
    path = _fetch_weights(f"ParticleNet_{inputs}.pt", SHA256[name])
    definition = named_tagger("particlenet", inputs=inputs)
    task = make_classification_task(JETCLASS_CLASSES)
    with prefix_errors(path):
        tagger = build_trained_tagger(
            custom or definition, read_weights(path)[0].arrays, task, _DOMAIN
        )
    record = Record(
        FORMAT_VERSION,
        definition.name,
        definition.options,
        JETCLASS_RADIUS,
        data=SHA256[name],
        task=task,
    )
    provenance = Provenance(
        "JetClass", tagger.model.count_parameters(), get_versions(), {}, _DOMAIN
    )
    return record, provenance, tagger


def _fetch_weights(file_name: str, sha256: str) -> Path:
    """Return the file in `JETJAX_MODELS` if that is set, or else download it into the cache."""
    if directory := os.environ.get(_DIRECTORY_VARIABLE):
        path = Path(directory, file_name).expanduser()
        if not path.is_file():
            raise InputError(f"{path}: no such file, with {_DIRECTORY_VARIABLE}={directory}")
        if compute_checksum(path) != sha256:
            raise InputError(f"{path}: is not the published file; see jetjax import-weaver")
        return path
    import pooch  # slow to import

    url = BASE_URL + file_name
    cache_directory = platformdirs.user_cache_path("jetjax") / "models"
    try:
        return Path(pooch.retrieve(url, f"sha256:{sha256}", file_name, cache_directory))
    except (OSError, ValueError) as error:
        cause = "checksum mismatch" if type(error) is ValueError else type(error).__name__
        raise InputError(
            f"{url}: cannot be downloaded into {cache_directory} ({cause}); copy it to a "
            f"directory, and set {_DIRECTORY_VARIABLE} to that directory"
        ) from error
