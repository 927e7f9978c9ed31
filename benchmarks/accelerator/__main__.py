"""Benchmark features and training on one accelerator, within ten minutes.

Each task runs in a process of its own. Several compile at once, and all others are paused while
one is timed. Every result is appended to the output file, as a line of JSON, when it is measured.
"""

import argparse
import json
import os
import sys
import tempfile
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from benchmarks.accelerator.scheduler import Job, run_jobs, run_worker
from benchmarks.accelerator.tasks import TASKS, Context


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], help="tasks to run, such as 'resident:*' or '*:part'")
    add("--exclude", action="append", default=[], metavar="PATTERN", help="tasks to omit")
    add("--list", action="store_true", help="print the names of the selected tasks, and exit")
    add("--output", type=Path, default=Path("work/benchmarks/accelerator.jsonl"))
    add("--data", type=Path, action="append", default=[], help="jets to use in place of synthetic")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="concurrent processes")
    add("--timeout", type=float, default=570, help="seconds after which all tasks are stopped")
    add("--no-torch-compile", action="store_true", help="time PyTorch in eager mode only")
    add("--smoke-test", action="store_true", help="use very few jets; the times are meaningless")
    add("--worker", nargs=3, help=argparse.SUPPRESS)
    return parser.parse_args()


def matches_any(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def append_record(path, name, record):
    line = json.dumps({"task": name} | record)
    with path.open("a") as file:
        print(line, file=file)
    print(line, flush=True)


def print_summary(path):
    """Print each task's latest rate in `path`, and its ratio to PyTorch's fastest mode."""
    records = [json.loads(line) for line in path.read_text().splitlines()]
    latest = {(record["task"], record.get("mode", "")): record for record in records}
    rates = {key: record.get("jets_per_second") for key, record in latest.items()}
    for (name, mode), rate in sorted(rates.items()):
        if rate is None:
            print(f"{name:40} failed: {latest[name, mode]['error'][:150]}")
            continue
        part, _, configuration = name.partition(":")
        peer_rates = [rates.get((f"pytorch:{configuration}", x)) for x in ("eager", "compiled")]
        line = f"{name:32}{mode:9}{rate:14,.0f} jets/s"
        if part in ("step", "epoch") and any(peer_rates):
            line += f"{rate / max(filter(None, peer_rates)):8.2f} x PyTorch"
        print(line)


def main():
    options = parse_arguments()
    if options.worker:
        name, directory, descriptor = options.worker
        make_context = partial(
            Context, Path(directory), options.data, options.smoke_test, not options.no_torch_compile
        )
        run_worker(
            int(descriptor), lambda pause_others: TASKS[name].run(make_context(pause_others))
        )
        return
    names = [name for name in TASKS if matches_any(name, options.patterns)]
    names = [name for name in names if not matches_any(name, options.exclude)]
    if not names:
        sys.exit(f"no task matches {options.patterns}; --list prints their names")
    if options.list:
        print(*names, sep="\n")
        return
    options.output.parent.mkdir(parents=True, exist_ok=True)
    # The processes share the device's memory and the host's cores.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "benchmarks.accelerator", *sys.argv[1:], "--worker"]
        jobs = [Job(name, [*command, name, directory], TASKS[name].is_large) for name in names]
        run_jobs(jobs, options.jobs, options.timeout, partial(append_record, options.output))
    print_summary(options.output)


if __name__ == "__main__":
    main()
