"""The command line. Each command parses its arguments, calls a workflow and prints the result."""

import atexit
import gc
import logging
import re
import signal
import sys
from typing import Any, NoReturn

import typer

from jetjax._runtime.progress import console, log
from jetjax._runtime.urls import redact_urls
from jetjax.cli import data, machine, taggers
from jetjax.errors import InputError

app = typer.Typer(
    help="Jet substructure and tagging in JAX.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (*data.COMMANDS, *taggers.COMMANDS, *machine.COMMANDS):
    app.command(cls=taggers.TrainCommand if command is taggers.train else None)(command)


class _ConsoleHandler(logging.Handler):
    """Logs through the console that draws the progress bars, so that lines do not interleave."""

    def emit(self, record: logging.LogRecord) -> None:
        console.out(record.getMessage(), highlight=False)


def main() -> None:
    """Run the command in `sys.argv`. A user error is reported in one line, without a traceback."""
    log.handlers = [_ConsoleHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    _reduce_garbage_collection()
    # Batch systems send SIGTERM before SIGKILL. Unwinding the stack removes partial outputs.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    arguments = sys.argv[1:] or ["--help"]
    try:
        sys.exit(app(arguments, prog_name="jetjax", standalone_mode=False))
    except typer.TyperException as error:
        _exit_with_error(error.format_message(), status=2)
    except KeyboardInterrupt, typer.Abort:
        _exit_with_error("interrupted; repeat the command to resume", status=130)
    except InputError as error:
        _exit_with_error(_replace_parameters_with_flags(str(error), arguments[0]))
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _replace_parameters_with_flags(message: str, command_name: str) -> str:
    """Rewrite each `parameter` or `parameter=value` in `message` as the command's flag.

    >>> _replace_parameters_with_flags("pass `signal='w'` or `match_pt=False`", "train")
    'pass --signal w or --no-match-pt'
    """
    group: Any = typer.main.get_command(app)
    parameters = getattr(group.commands.get(command_name), "params", ())
    options = {x.name: x for x in parameters if x.param_type_name == "option"}

    def format_flag(match: re.Match[str]) -> str:
        option, value = options.get(match[1]), match[2]
        if option is None:
            return match[0]
        if option.is_flag and value == "False":
            return option.secondary_opts[0] if option.secondary_opts else match[0]
        if option.is_flag or value is None:
            return option.opts[0]
        return f"{option.opts[0]} {value.strip('\'"')}"

    return re.sub(r"`(\w+)(?:=([^`]+))?`", format_flag, message)


def _reduce_garbage_collection() -> None:
    """Avoid traversing JAX's objects on import and at exit, a third of a short command's time."""
    gc.set_threshold(20_000)
    atexit.register(_freeze_objects)


def _freeze_objects() -> None:
    if "triton" not in sys.modules:  # its bindings would report frozen objects as leaks
        gc.freeze()


def _exit_with_error(message: str, status: int = 1) -> NoReturn:
    print("jetjax:", *redact_urls(message).split("\n"), file=sys.stderr)
    sys.exit(status)
