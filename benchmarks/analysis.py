"""The latency of exported taggers in onnxruntime, and the cost of a calibration in scoring."""

import tempfile
from pathlib import Path

import numpy as np

import jetjax
from benchmarks.harness import (
    build_untrained_tagger,
    load_top_jets,
    make_row,
    register_case,
    time_best,
    time_once,
)
from benchmarks.weaver_nets import make_onnx_session, time_particlenet_in_onnxruntime
from jetjax.exporters import onnx
from jetjax.taggers import TAGGERS


@register_case("onnx_latency")
def time_onnx_latency():
    """Time one unpadded jet per call, from four-momenta. The peer's inputs are precomputed."""
    sample = load_top_jets(20)
    jets = sample.jets
    peer_seconds = time_particlenet_in_onnxruntime(sample)
    for name in TAGGERS:
        fields = ("p4", "charge", "vertex") if name == "2pcnn-full" else ("p4",)
        arrays = {field: getattr(jets, field) for field in fields}
        session = make_onnx_session(
            onnx.export_tagger(build_untrained_tagger(name), arrays).content
        )
        feeds = [
            {field: x[[index], :size] for field, x in arrays.items()}
            for index, size in enumerate(sample.sizes)
        ]
        seconds = time_best(lambda: [session.run(None, feed) for feed in feeds])  # noqa: B023
        row = make_row(name, seconds, "ParticleNet in onnxruntime", peer_seconds, count=len(sample))
        yield row | {"table": "latency"}


@register_case("calibration", "efn")
def time_calibrated_scoring(name):
    sample = load_top_jets(2000)
    sample = sample[sample.sizes < 128]
    large_sample = sample[np.arange(10_000) % len(sample)]
    with tempfile.TemporaryDirectory() as directory:
        run = jetjax.train(name, sample[:400], Path(directory, "plain"), epochs=1)
        for mass in ("jet_mass", "sd_mass"):
            options = {"mistag": [0.2, 0.4], "flat_in": [mass, "jet_pt"]}
            calibrated = jetjax.calibrate(run, sample, Path(directory, mass), **options).tagger
            calls = [lambda x=x: jetjax.compute(x, large_sample) for x in (calibrated, run.tagger)]
            seconds, peer_seconds = np.min(
                [[time_once(call) for call in calls] for _ in range(6)], axis=0
            )
            work = f"scoring with {name}, flat in {mass} and pT"
            yield make_row(
                work, seconds, "without calibration", peer_seconds, count=len(large_sample)
            )
