"""Run the CPU benchmarks, and store the results that `make docs` puts in the manual.

For a GPU, run `python -m benchmarks.accelerator`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import (  # noqa: F401  (importing registers the cases)
    analysis,
    coffea_processor,
    commands,
    data,
    epochs,
    events,
    extra_inputs,
    features,
    first_calls,
    observables,
    pileup,
    sizes,
    spectral,
    training,
    weaver_nets,
)
from benchmarks.harness import CASES

RESULTS_PATH = Path(__file__).parent / "results.json"


def run_case(name):
    """Run the case in a new process, with empty compilation caches, and return its rows."""
    case = CASES[name]
    cores = sorted(os.sched_getaffinity(0))[: case.core_count]
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    environment["JAX_PLATFORMS"] = "cpu"
    with tempfile.TemporaryDirectory() as cache:
        output = subprocess.check_output(
            [sys.executable, "-m", "benchmarks", "--child", name],
            env=environment | {"JETJAX_CACHE_DIR": cache},
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
    return json.loads(output.splitlines()[-1], parse_float=lambda x: float(f"{float(x):.3g}"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="prefixes of the cases to run")
    parser.add_argument("--quick", action="store_true", help="skip the slow cases")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print("\n" + json.dumps(list(CASES[options.child].generate_rows())))
        return
    results = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
    for name, case in CASES.items():
        is_selected = name.startswith(tuple(options.only or [""]))
        if is_selected and not (options.quick and case.is_slow):
            results[name] = run_case(name)
            print(*results[name], sep="\n", flush=True)
            lines = (f"{json.dumps(x)}: {json.dumps(results[x])}" for x in CASES if x in results)
            RESULTS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


main()
