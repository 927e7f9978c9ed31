"""Read and write training settings as TOML."""

import os
from pathlib import Path
from typing import Any

import msgspec

from jetjax._runtime.files import PathLike, read_toml
from jetjax._runtime.urls import format_source, is_url
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.io.loading import Data, ensure_list
from jetjax.runs.record import Record
from jetjax.runs.run import Run
from jetjax.settings import PYTHON_ARGUMENTS, SETTINGS, DataSettings, Sources
from jetjax.taggers.importing import is_import_name

_SOURCE_KEYS = ("data", "val", "test")
_LIST_KEYS = ("signal", "background", "classes", "extra_inputs", "collections", "auxiliary_targets")
_FIELD_TYPES: dict[str, Any] = {"tagger": str, "data": Sources, "options": dict[str, Any]} | {
    name: setting.type for name, setting in SETTINGS.items()
}
_SettingsFile: Any = msgspec.defstruct(
    "Settings",
    [(name, field_type | None, None) for name, field_type in _FIELD_TYPES.items()],
    forbid_unknown_fields=True,
    omit_defaults=True,
)


def read_settings(path: PathLike) -> dict[str, Any]:
    """Read arguments for `train` from a TOML file, such as a run's `settings.toml`.

    Args:
        path: the file. Relative paths in it are resolved against its directory.

    Returns:
        Keyword arguments for `train`, including the tagger's options from the `[options]` table.
    """
    directory = Path(path).parent
    settings = msgspec.to_builtins(read_toml(Path(path), _SettingsFile))
    for key in settings.keys() & _SOURCE_KEYS:
        settings[key] = [
            source if is_url(source) else directory / source
            for source in ensure_list(settings[key])
        ]
    if "init" in settings and (directory / settings["init"]).exists():  # else a published model
        settings["init"] = directory / settings["init"]
    if is_import_name(settings.get("tagger")):
        settings["tagger"] = _resolve_import_name(settings["tagger"], directory)
    options = settings.pop("options", {})
    if non_options := options.keys() & {*_FIELD_TYPES, "out", *PYTHON_ARGUMENTS}:
        raise InputError(
            f"{path}: {min(non_options)} is not a tagger option; move it above [options]"
        )
    return options | settings


def _resolve_import_name(name: str, directory: Path) -> str:
    """Resolve FILE.py:NAME against `directory`, and MODULE:NAME too if MODULE.py is in it."""
    module, _, attribute = name.rpartition(":")
    path = directory / f"{module.removesuffix('.py')}.py"
    return f"{path}:{attribute}" if module.endswith(".py") or path.is_file() else name


def format_settings(
    record: Record,
    sources: dict[str, Data],
    init_run: Run | None,
    run_directory: Path,
    data_settings: DataSettings,
) -> str:
    """Return the TOML text that reproduces a run, with paths relative to `run_directory`."""

    def make_relative(path: PathLike) -> str:
        if is_url(path):
            return format_source(path)  # without credentials
        return os.path.relpath(Path(path).resolve(), run_directory.resolve())

    paths = {
        key: [make_relative(source) for source in ensure_list(data)]
        for key, data in sources.items()
        if not any(isinstance(source, Sample) for source in ensure_list(data))
    }
    tagger, options = record.tagger, record.options
    if record.tagger_import:
        tagger, options = record.tagger_import.name, record.tagger_import.options
        if ".py:" in tagger:
            tagger = make_relative(tagger)
    task_settings = {
        name: ensure_list(value) if name in _LIST_KEYS else value
        for name, value in msgspec.structs.asdict(data_settings).items()
        if name not in _SOURCE_KEYS and value is not None and value is not False
    }
    settings = {
        "tagger": tagger,
        **paths,
        **task_settings,
        "radius": record.radius,
        "init": make_relative(init_run) if init_run else None,
        **msgspec.to_builtins(record.training),
        "options": {
            name: x for name, x in options.items() if name not in SETTINGS and x is not None
        },
    }
    specified = {key: value for key, value in settings.items() if value not in (None, [], {})}
    text = msgspec.toml.encode(specified).decode()
    has_python_code = record.code and (not record.tagger_import or "loss" in record.code)
    if has_python_code or paths.keys() != sources.keys():
        return "# Some arguments of this run were Python objects, and are omitted.\n" + text
    return text
