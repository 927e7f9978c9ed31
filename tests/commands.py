"""Helpers that run the command line in this process, which is fast, or in a subprocess."""

import os
import subprocess
import sys

import pytest

from jetjax import cli
from jetjax._runtime.progress import log


def build_command(*arguments):
    """Return the argument list that runs jetjax with `arguments`."""
    return [sys.executable, "-m", "jetjax", *map(str, arguments)]


def start_process(*arguments, devices=1, **options):
    """Start a subprocess with `devices` CPU devices, and capture its output."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*map(str, arguments)], env=environment, **pipes, **options)


def wait_for_process(process):
    """Wait for `process`, assert that it succeeded, and return its stdout and stderr."""
    out, errors = process.communicate(timeout=200)
    assert process.returncode == 0, errors
    return out + errors


def call_cli(capsys, *arguments):
    """Run jetjax in this process, and return its exit status, stdout and stderr."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as raised:  # noqa: PT012
        patch.setattr("sys.argv", ["jetjax", *map(str, arguments)])
        patch.setattr("signal.signal", lambda *_: None)
        for name in ("handlers", "propagate", "level"):
            patch.setattr(log, name, getattr(log, name))
        cli.main()
    return raised.value.code or 0, *capsys.readouterr()
