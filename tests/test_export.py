"""Exported taggers, in onnxruntime and through jax.export."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, nets
from jetjax.exporters import onnx as exporter
from jetjax.taggers import TAGGERS
from jetjax.taggers.model import Model
from tests.commands import call_cli
from tests.small_taggers import make_untrained_tagger, mark_variants_release
from tests.toys import SIMPLE_TAGGER, make_toy_jets, shuffle_constituents

RUN = Path(__file__).parent / "fixtures/run_1_efn"


def run_onnx(content, arrays):
    session = onnxruntime.InferenceSession(content)
    outputs = session.run(None, {x.name: np.asarray(arrays[x.name]) for x in session.get_inputs()})
    return dict(zip((x.name for x in session.get_outputs()), outputs, strict=True))


def get_arrays(jets, names=("p4", "charge", "vertex")):
    return {name: getattr(jets, name) for name in names}


OLD_RUNTIME_SCRIPT = """
import numpy as np, onnxruntime
assert onnxruntime.__version__ == "1.9.0"
session = onnxruntime.InferenceSession("model.onnx")
np.save("logit.npy", session.run(["logit"], dict(np.load("inputs.npz")))[0])
"""


def run_in_old_runtime(python, exported, directory):
    """Return the logits from onnxruntime 1.9, which the interpreter `python` must have."""
    (directory / "model.onnx").write_bytes(exported.content)
    np.savez(directory / "inputs.npz", **exported.inputs)
    subprocess.run([python, "-I", "-c", OLD_RUNTIME_SCRIPT], cwd=directory, check=True)
    return np.load(directory / "logit.npy")


@pytest.mark.slow
@pytest.mark.parametrize("name", mark_variants_release(TAGGERS))
def test_onnx_scores_match_for_any_constituent_order_and_padding(name, tmp_path):
    tagger = make_untrained_tagger(name)
    jets = make_toy_jets(6)
    names = ("p4", "charge", "vertex") if name in ("2pcnn-full", "transformer") else ("p4",)
    exported = exporter.export_tagger(tagger, get_arrays(jets, names))
    onnx.checker.check_model(exported.content)
    opset = onnx.load_from_string(exported.content).opset_import[0].version
    assert opset == (16 if name in ("cnn", "cnn1") else 15)  # images need a scatter that adds
    if opset == 15 and (python := os.environ.get("JETJAX_OLD_ONNXRUNTIME_PYTHON")):
        actual = run_in_old_runtime(python, exported, tmp_path)
        assert_allclose(actual, exported.outputs["logit"], atol=1e-4)
    wider = shuffle_constituents(jetjax.Sample(jets).padded(37))[0]
    assert_allclose(
        run_onnx(exported.content, get_arrays(wider))["logit"], exported.outputs["logit"], atol=1e-4
    )
    for jet_count, length in ((1, 1), (2, 3), (0, 5), (2, 0)):
        cropped = {key: x[:jet_count, :length].copy() for key, x in get_arrays(jets).items()}
        cropped["p4"][1:] = 0  # the second jet is empty
        padded = {key: np.zeros_like(x) for key, x in get_arrays(jets, names).items()}
        for key, values in padded.items():
            values[:jet_count, :length] = cropped[key]
        expected = tagger(jetjax.Jets.from_p4(**padded))[:jet_count]
        assert_allclose(run_onnx(exported.content, cropped)["score"], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nbody", "cnn", "2pcnn", "particlenet"])
def test_net_only_export_matches_and_describes_each_input(name):
    tagger = make_untrained_tagger(name)
    jets = make_toy_jets(6)
    description = jetjax.named_tagger(name, **{"radius": 0.8} if name == "cnn" else {}).inputs
    exported = exporter.export_net(tagger, get_arrays(jets, ["p4"]), description)
    assert_allclose(run_onnx(exported.content, exported.inputs)["score"], tagger(jets), atol=1e-4)
    model = onnx.load_from_string(exported.content)
    assert all(f"{x.name}:" in model.doc_string for x in model.graph.input)


STANDALONE_SCRIPT = """
import json, sys, jax, numpy as np, onnxruntime
examples = json.load(open("a.onnx.json"))
p4, expected = np.float32(examples["inputs"]["p4"]), examples["outputs"]["score"]
stablehlo = jax.export.deserialize(bytearray(open("a.jax", "rb").read()))
assert {"cpu", "cuda"} <= set(stablehlo.platforms)
session = onnxruntime.InferenceSession("a.onnx")
assert [(x.name, x.shape[2]) for x in session.get_inputs()] == [("p4", 4)]
np.testing.assert_allclose(session.run(None, {"p4": p4})[0], expected, atol=1e-5)
np.testing.assert_allclose(stablehlo.call(p4[:3]), expected[:3], atol=1e-5)
assert "jetjax" not in sys.modules
"""


@pytest.mark.slow
def test_exports_reproduce_their_example_scores_without_jetjax(capsys, tmp_path):
    for name in ("a.onnx", "a.jax"):
        assert call_cli(capsys, "export", RUN, "--out", tmp_path / name)[0] == 0
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT], cwd=tmp_path, check=True)
    examples = json.loads((tmp_path / "a.onnx.json").read_text())
    jets = jetjax.Jets.from_p4(np.float32(examples["inputs"]["p4"]))
    assert_array_equal(np.float32(examples["outputs"]["score"]), jetjax.load_tagger(RUN)(jets))
    with pytest.raises(InputError, match="already"):
        jetjax.export(RUN, tmp_path / "a.onnx")


def test_onnx_export_of_rounding_and_integer_features_matches_jax():
    def compute_features(jets):
        count = jets.multiplicity
        columns = (
            jax.lax.round(count / 2),
            1e9 * jnp.log1p(1e-12 * jets.pt),
            count & 3,
            jnp.maximum(count > 15, jets.eta > 0),
            jnp.where(jets.eta > 0, count.astype(jnp.int16), 0),
        )
        return jnp.stack([x.astype(jnp.float32) for x in columns], axis=-1)

    net = nets.DenseNet(5, [], rngs=nnx.Rngs(0))
    tagger = jetjax.TrainedTagger(Model(jetjax.Tagger(compute_features, net)))
    jets = make_toy_jets(16)
    exported = exporter.export_tagger(tagger, get_arrays(jets, ["p4"]))
    actual = run_onnx(exported.content, exported.inputs)["logit"]
    assert_allclose(actual, tagger.logit(jets), atol=1e-4)


def test_onnx_export_error_names_the_unsupported_primitive():
    def compute_features(jets):
        return jax.scipy.special.gammaln(SIMPLE_TAGGER.features(jets))

    tagger = jetjax.TrainedTagger(Model(replace(SIMPLE_TAGGER, features=compute_features)))
    with pytest.raises(InputError, match=r"export it as \.jax .*lgamma"):
        exporter.export_tagger(tagger, get_arrays(make_toy_jets(2), ["p4"]))
