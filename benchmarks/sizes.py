"""Every feature, tagger and command, on synthetic jets of several counts and multiplicities."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import jetjax
from benchmarks import peers
from benchmarks.commands import time_cold_and_warm
from benchmarks.features import FEATURES
from benchmarks.harness import (
    WORK_DIRECTORY,
    build_untrained_tagger,
    get_peak_megabytes,
    load_top_jets,
    make_synthetic_sample,
    register_case,
    time_best,
    time_once,
)
from jetjax.taggers import TAGGERS

# (jet count, constituents per jet). The last reuses the executables of the one before it.
SIZES = ((1, 100), (1000, 100), (64, 1000), (1000, 10), (10_000, 10))
CUBIC_FEATURES = ("C2", "D2", "N2")
COMMANDS = {
    "info": "info {data}",
    "convert": "convert {data} --out {out}",
    "features": "features {data} --set nbody --out {out}.parquet",
    "train": "train nbody {data} --epochs 2 --val-fraction 0.3 --out {out}",
    "predict": "predict {run} {data} --extrapolate --out {out}.parquet",
    "compare": "compare {run} --data {data} --extrapolate --out {out}",
    "explain": "explain {run} {data} --out {out}",
}
NEED_BOTH_CLASSES = ("train", "compare")


def time_compute_by_size(function):
    """Yield, for each of `SIZES`, the times of the first call and of a later one."""
    for size in SIZES:
        call = partial(jetjax.compute, function, make_synthetic_sample(*size))
        if size == SIZES[-1]:
            yield None, time_once(call)
        else:
            cold = time_once(call)
            yield cold, time_once(call) if cold > 5 else time_best(call)


def make_size_row(work, times, ratios=()):
    cells = [{"cold": pair[0], "warm": pair[1]} if pair else None for pair in times]
    cells_by_size = {
        f"{jets:,} of {size:,}": x for (jets, size), x in zip(SIZES, cells, strict=True)
    }
    return {
        "work": work,
        "sizes": cells_by_size,
        "ratios": ratios,
        "megabytes": get_peak_megabytes(),
    }


@register_case("feature_by_size", *FEATURES, is_slow=True)
def time_feature_by_size(name):
    times = list(time_compute_by_size(FEATURES[name]))
    row = make_size_row(name, times)

    def measure_peer_ratio(index):
        jets, constituents = SIZES[index]
        count = 2 if name in CUBIC_FEATURES and constituents > 100 else min(jets, 300)
        if peer := peers.make_python_peers(make_synthetic_sample(count, constituents).jets).get(
            name
        ):
            return time_best(peer[1], 1) / count / (times[index][1] / jets)
        return None

    yield row | {"ratios": list(filter(None, map(measure_peer_ratio, (1, 2))))}


@register_case("tagger_by_size", *TAGGERS, is_slow=True)
def time_tagger_by_size(name):
    yield make_size_row(f"scoring with {name}", time_compute_by_size(build_untrained_tagger(name)))


@register_case("command_by_size", *COMMANDS, is_slow=True)
def time_command_by_size(name):
    run = jetjax.train(
        "nbody", load_top_jets(1000), WORK_DIRECTORY / "run", epochs=1
    ).folder.resolve()

    def time_command(jets, constituents):
        if jets == 1 and name in NEED_BOTH_CLASSES:
            return None
        with tempfile.TemporaryDirectory() as directory:
            data, rows = Path(directory, "jets.npz"), np.arange(jets)
            p4 = make_synthetic_sample(jets, constituents).jets.p4
            np.savez(data, p4=p4, label=rows % 2, event_id=rows, radius=0.8)
            return time_cold_and_warm(COMMANDS[name], data=data, run=run)

    yield make_size_row(f"jetjax {name}", [time_command(*size) for size in SIZES])
