"""Arguments and options that several commands share."""

import re
from collections.abc import Callable, Sequence
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jetjax.settings import SETTINGS, ClassNames, Setting, Sources

Data = Annotated[
    list[str], Argument(help="Stores, jet files, URLs, globs or TOML dataset configs.")
]
RunDirectory = Annotated[Path, Argument(help="A run directory, or a published model's name.")]
OutputDirectory = Annotated[Path, Option(help="The output directory.")]
OutputTable = Annotated[Path, Option(help="The output file: .parquet, .root, .h5 or .csv.")]
Radius = Annotated[float | None, Option(help="The jet radius, for data that does not state it.")]
BodyCount = Annotated[
    int | None, Option("--m", help="nbody: the M of M-body phase space (default 8).")
]
Signal = Annotated[list[str] | None, Option(help="The signal classes, such as Tbqq or 0-14.")]
Background = Annotated[
    list[str] | None, Option(help="The background classes (default: all others).")
]


def drop_unset(options: dict[str, Any]) -> dict[str, Any]:
    """Remove options that the user omitted, so that defaults are defined only in the workflows."""
    return {name: value for name, value in options.items() if value is not None and value != []}


def add_setting_flags[Command: Callable[..., None]](command: Command) -> Command:
    """Replace the `**` parameter of `command` with one flag for each setting of `train`."""
    *named, _ = signature(command).parameters.values()
    flags = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=_build_flag(setting))
        for name, setting in SETTINGS.items()
    ]
    command.__signature__ = signature(command).replace(parameters=named + flags)  # type: ignore[attr-defined]
    return command


def _build_flag(setting: Setting) -> Any:
    def format_flag(match: re.Match[str]) -> str:
        return ("--no-" if match[2] == "False" else "--") + match[1].replace("_", "-")

    flag_type, text = setting.type, re.sub(r"`(\w+)=?(\w*)`", format_flag, setting.description)
    if flag_type in (Sources | None, ClassNames, Sequence[str]):
        flag_type, text = list[str], f"{text} Repeatable."
    if setting.default not in (None, ()) and setting.default is not False:
        text += f" Default: {setting.default}."
    return Annotated[flag_type | None, Option(help=text[0].upper() + text[1:])]
