"""Importing a custom tagger that the user names as MODULE:NAME or FILE.py:NAME.

Importing runs code. The name must therefore come from an argument of a command or function, or
from a settings file that the user names, and never from a run or a data file.
"""

import importlib
import inspect
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from jetjax.errors import InputError
from jetjax.taggers.options import convert_options
from jetjax.taggers.tagger import Tagger


class TaggerImport(msgspec.Struct, frozen=True):
    """The MODULE:NAME that a run was trained with, and the options if NAME is a function."""

    name: str
    options: dict[str, Any] = {}


def is_import_name(tagger: object) -> bool:
    """Return whether `tagger` has the form MODULE:NAME, unlike the name of a built-in tagger."""
    return isinstance(tagger, str) and ":" in tagger


def import_tagger(
    name: str,
    options: Mapping[str, Any],
    recorded: TaggerImport | None,
    radius: float | None = None,
) -> tuple[Tagger, TaggerImport]:
    """Import the tagger `name`, and return it with the record of that import.

    Args:
        name: MODULE:NAME or FILE.py:NAME, where NAME is a `Tagger` or a function that returns one.
        options: the arguments of that function.
        recorded: a run's import, which supplies the other arguments. Its name is not used.
        radius: the jet radius, for a function that requires the argument `radius`.
    """
    factory = _import_factory(name)
    parameters = inspect.signature(factory).parameters
    if recorded and parameters:
        options = {**recorded.options, **options}
    if (
        radius
        and "radius" in parameters
        and parameters["radius"].default is inspect.Parameter.empty
    ):
        options = {**options, "radius": radius}
    options = convert_options(factory, name, options)
    tagger = factory(**options)
    if not isinstance(tagger, Tagger):
        raise InputError(
            f"{name} must be a Tagger or a function that returns one, got {type(tagger).__name__}"
        )
    return tagger, TaggerImport(name, options)


def _import_factory(name: str) -> Callable[..., Any]:
    module, _, attribute = name.rpartition(":")
    is_module_name = all(part.isidentifier() for part in module.split("."))
    if not (attribute.isidentifier() and (is_module_name or module.endswith(".py"))):
        raise InputError(f"`tagger` must be MODULE:NAME or FILE.py:NAME, got {name!r}")
    namespace = _run_file(Path(module)) if module.endswith(".py") else _import_module(module)
    if attribute not in namespace:
        taggers = [key for key, value in namespace.items() if isinstance(value, Tagger)]
        hint = f"; its taggers are {', '.join(taggers)}" if taggers else ""
        raise InputError(f"{name}: {module} does not define {attribute}{hint}")
    value = namespace[attribute]
    return value if inspect.isfunction(value) or isinstance(value, partial) else lambda: value


def _run_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    with _prepend_import_path(path.parent):
        return runpy.run_path(str(path))


def _import_module(module: str) -> dict[str, Any]:
    """Import from the working directory too, as `python -m` does."""
    try:
        with _prepend_import_path(Path.cwd()):
            return vars(importlib.import_module(module))
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # an import within the module failed
            raise
        raise InputError(
            f"no module {module!r} is installed or in the working directory {Path.cwd()}"
        ) from error


@contextmanager
def _prepend_import_path(directory: Path) -> Iterator[None]:
    entry = str(directory.resolve())
    sys.path.insert(0, entry)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(entry)
