"""Whole epochs of `jetjax.train`, against PyTorch with length buckets.

jetjax starts from four-momenta, and shuffles and pads them. PyTorch gets batches of precomputed
inputs. An epoch of either ends with a validation pass over one eighth as many jets.
"""

import tempfile
import time
from contextlib import suppress

import jetjax
from benchmarks.harness import (
    StopTrainingError,
    get_peak_megabytes,
    load_mixed_jets,
    make_row,
    register_case,
    time_once,
)
from jetjax.diagnostics.check_cases import build_default_tagger
from jetjax.taggers import TAGGERS

BUCKET_COUNT = 8  # of PyTorch's length buckets, which are quantiles of the constituent count
DENSE_TAGGERS = "nbody", "tjet", "efp"
WEAVER_TAGGERS = "part", "particlenet"
PEER_NAMES = dict.fromkeys(WEAVER_TAGGERS, "weaver") | {"lgatr": "lgatr"}
VARIANTS = {"part-v3": ("part", {"version": 3})}  # weaver's options have the same names
# Steps per epoch, each a multiple of BUCKET_COUNT, so that PyTorch's batches are full.
STEP_COUNTS = {"nbody": 224, "tjet": 720, "efp": 224, "cnn": 16, "pfn": 32, "efn": 32}
TEST_JET_COUNT = 64  # `train` requires a test split, but is stopped before it uses one


@register_case("epoch", *TAGGERS, *VARIANTS)
def time_epochs(label, step_count=None, batch_size=None):
    """Alternate the epochs of jetjax and of PyTorch, and compare the fastest of each.

    The row's `cold` is the time from calling `train` to the end of its first epoch. Its peak memory
    is read after the second epoch, before PyTorch is imported.
    """
    name, options = VARIANTS.get(label, (label, {}))
    batch_size = batch_size or build_default_tagger(name).batch_size
    train_count = batch_size * (step_count or STEP_COUNTS.get(name, BUCKET_COUNT))
    sample = load_mixed_jets(train_count + train_count // 8 + TEST_JET_COUNT)
    train, test = sample[:train_count], sample[-TEST_JET_COUNT:]
    validation = sample[train_count:-TEST_JET_COUNT]
    epoch_count = 6 if name in DENSE_TAGGERS else 3
    seconds, peer_seconds, details, run_peer_epoch = [], [], {}, None

    def record_epoch(metrics):
        nonlocal run_peer_epoch
        if metrics["epoch"] == 1:
            details["cold"] = time.perf_counter() - start_time
            return
        if run_peer_epoch is None:
            details["megabytes"] = get_peak_megabytes()
            from benchmarks.torch_training import make_torch_epoch

            run_peer_epoch = make_torch_epoch(
                name, train, validation, batch_size, BUCKET_COUNT, **options
            )
        seconds.append(metrics["seconds"])
        peer_seconds.append(time_once(run_peer_epoch))
        if metrics["epoch"] == epoch_count:
            raise StopTrainingError

    settings = {"epochs": epoch_count, "patience": epoch_count, "batch_size": batch_size}
    settings |= {"val": validation, "test": test, "match_pt": False} | options
    with tempfile.TemporaryDirectory() as directory, suppress(StopTrainingError):
        start_time = time.perf_counter()
        jetjax.train(name, train, directory, callbacks=[record_epoch], **settings)
    from benchmarks.torch_training import COMPILED_ON_CPU

    peer = PEER_NAMES.get(name, "PyTorch")
    peer = f"compiled {peer}" if name in COMPILED_ON_CPU else peer
    row = make_row(f"{label} epoch", min(seconds), peer, min(peer_seconds), count=train_count)
    details |= {"jet_count": train_count, "constituents": float(train.sizes.mean())}
    yield row | details | {"table": "epochs"}
