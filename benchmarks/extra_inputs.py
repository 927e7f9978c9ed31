"""The cost of a tagger's `extra_inputs`."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from threading import Lock

import numpy as np

import jetjax
from benchmarks.harness import StopTrainingError, load_mixed_jets, make_row, register_case

TRAIN_JET_COUNT, HELD_OUT_JET_COUNT = 192, 32
EPOCH_COUNT = 5
EXTRA_INPUTS = [
    *("quality", "hits", "x0", "x1", "x2", "x3", "x4"),
    *("arcsinh(x0 / x1)", "log(pt / jet_pt) * x2", "charge * x3"),
]


def load_jets_with_extras(count):
    sample, rng = load_mixed_jets(count), np.random.default_rng(0)
    shape = sample.jets.mask.shape
    extras = {f"x{index}": rng.lognormal(size=shape).astype("f") for index in range(5)}
    extras |= {"quality": rng.integers(0, 4, shape), "hits": rng.integers(0, 20, shape)}
    return sample.replace(jets=replace(sample.jets, extras=extras))


@register_case("extra_inputs")
def time_extra_inputs():
    """Train the published ParT with and without ten more inputs, and alternate their epochs."""
    sample = load_jets_with_extras(TRAIN_JET_COUNT + 2 * HELD_OUT_JET_COUNT)
    train, held_out = sample[:TRAIN_JET_COUNT], sample[TRAIN_JET_COUNT:]
    settings = {"val": held_out[::2], "test": held_out[1::2], "match_pt": False}
    turns = Lock(), Lock()  # a training runs from acquiring its lock until it releases the other
    turns[1].acquire()

    def time_epochs(index, extra_inputs):
        seconds = []

        def record_epoch(metrics):
            seconds.append(metrics["seconds"])
            if len(seconds) == EPOCH_COUNT:
                raise StopTrainingError
            turns[1 - index].release()
            if not turns[index].acquire(timeout=600):
                raise TimeoutError("the other training has failed")

        turns[index].acquire()
        try:
            with tempfile.TemporaryDirectory() as directory, suppress(StopTrainingError):
                options = settings | {"extra_inputs": extra_inputs, "callbacks": [record_epoch]}
                jetjax.train("part", train, directory, **options)
        finally:
            turns[1 - index].release()
        return min(seconds[1:])

    with ThreadPoolExecutor(2) as executor:
        plain_seconds, seconds = executor.map(time_epochs, (0, 1), ([], EXTRA_INPUTS))
    work = f"part epoch, {len(EXTRA_INPUTS)} extra inputs"
    yield make_row(work, seconds, "without them", plain_seconds, count=TRAIN_JET_COUNT)
