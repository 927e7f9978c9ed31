"""`pretrain`: train a tagger on JetClass's own files, with its published settings."""

import glob
from functools import partial
from pathlib import Path
from typing import Any

from jetjax._runtime import hosts
from jetjax._runtime.files import PathLike
from jetjax._runtime.progress import log
from jetjax.errors import InputError, check_choice
from jetjax.pretrained.weaver import JETCLASS_CLASSES
from jetjax.runs.run import Run
from jetjax.settings import Settings, partition_settings
from jetjax.taggers import named_tagger
from jetjax.workflows.convert import convert
from jetjax.workflows.train import train

# arXiv:2202.03772, section 5.1. Five epochs of 100 million jets approximate its million steps.
_SHARED_SETTINGS: dict[str, Any] = {
    "inputs": "full",
    "classes": JETCLASS_CLASSES,
    "match_pt": False,
    "epochs": 5,
    "batch_size": 512,
    "optimizer": "ranger",
    "learning_rate": 1e-3,
    "max_gradient_norm": 0.0,
    "weight_decay": 0.0,
    "schedule": "flat-decay",
    "warmup": 0.0,
    "augment": "none",
}
PUBLISHED_SETTINGS = {
    "part": _SHARED_SETTINGS,
    "particlenet": _SHARED_SETTINGS | {"learning_rate": 1e-2},
    "lgatr": _SHARED_SETTINGS | {"size": "published", "max_gradient_norm": 1.0},  # 2512.17011
}
_SPLIT_DIRECTORIES = {"data": "train_100M", "val": "val_5M", "test": "test_20M"}


def pretrain(
    tagger: str,
    directory: PathLike,
    out: PathLike,
    *,
    stores: PathLike | None = None,
    **settings: Any,
) -> Run:
    """Train a tagger on the ten classes of JetClass, with the settings that its authors published.

    The ROOT files are first copied to stores, from which training streams. Repeating a call
    resumes it.

    Args:
        tagger: "part", "lgatr" or "particlenet".
        directory: has the ROOT files in `train_100M`, `val_5M` and `test_20M`, directly or under
            `Pythia`. Any subset of the files that has all ten classes in each split will do.
        out: the run directory.
        stores: the directory for the stores, which runs can share. The default is `jetclass-stores`
            beside `out`.
        settings: any settings of `train` and options of the tagger, such as `inputs="kin"`. They
            override the published ones. An `optimizer` also replaces the published learning rate
            and clipping.

    Returns:
        The finished run, which `train` takes as `init`.
    """
    check_choice("tagger", tagger, PUBLISHED_SETTINGS)
    published = dict(PUBLISHED_SETTINGS[tagger])
    settings = {name: value for name, value in settings.items() if value is not None}
    if settings.get("optimizer", published["optimizer"]) != published["optimizer"]:
        del published["learning_rate"], published["max_gradient_norm"]
    settings = published | settings
    settings.setdefault("patience", settings["epochs"])
    _validate_settings(tagger, settings)
    sources = {
        key: _find_split(Path(directory), name)
        for key, name in _SPLIT_DIRECTORIES.items()
        if key not in settings
    }
    store_directory = Path(out).parent / "jetclass-stores" if stores is None else Path(stores)
    for key, source in sources.items():
        pattern, store = f"{glob.escape(str(source))}/*.root", store_directory / source.name
        log.info("Copying %s to %s", source, store)
        hosts.broadcast_from_primary(partial(convert, pattern, store))
        settings[key] = store
    return train(tagger, out=out, **settings)


def _validate_settings(tagger: str, settings: dict[str, Any]) -> None:
    """Raise on an invalid setting before the files are copied, which takes hours."""
    arguments = {k: x for k, x in settings.items() if k not in ("loss", "callbacks")}
    if not isinstance(arguments["optimizer"], str):
        del arguments["optimizer"]
    _, stated, options = partition_settings(arguments)
    Settings.from_values({"learning_rate": named_tagger(tagger, **options).learning_rate} | stated)


def _find_split(directory: Path, name: str) -> Path:
    for candidate in (directory / name, directory / "Pythia" / name):
        if any(candidate.glob("*.root")):
            return candidate
    raise InputError(
        f"{directory}: has no files {name}/*.root or Pythia/{name}/*.root; `directory` must have "
        "JetClass's layout"
    )
