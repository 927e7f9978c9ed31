"""Exports of taggers with collections, integer inputs and several outputs."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jetjax
from jetjax import InputError, Sample, Tagger
from jetjax.exporters import onnx as exporter
from jetjax.exporters import stablehlo
from jetjax.exporters.inputs import build_jets, make_example_arrays
from jetjax.taggers.domain import Domain
from jetjax.taggers.model import Model
from tests.test_export import run_onnx
from tests.toy_collections import make_jets_with_collections

INPUT_NAMES = ["p4", "sv.p4", "sv.dxy", "tracks.p4", "tracks.quality"]


def select_inputs(jets):
    vertices, tracks = jets.collections["sv"], jets.collections["tracks"]
    return {
        "energy": jets.p4[..., 3] / 100,
        "dxy": vertices.extras["dxy"] / 10,
        "quality": tracks.extras["quality"],
        "track_mask": tracks.mask,
    }


class PooledNet(nnx.Module):
    """Sums each list of `select_inputs`, after embedding the integer track quality."""

    def __init__(self, rngs):
        self.embedding = nnx.Embed(8, 1, rngs=rngs)
        self.head = nnx.Linear(3, 2, rngs=rngs)

    def __call__(self, inputs):
        tracks = self.embedding(inputs["quality"])[..., 0] * inputs["track_mask"] / 10
        sums = [x.sum(axis=1) for x in (inputs["energy"], inputs["dxy"], tracks)]
        return self.head(jnp.stack(sums, axis=-1)) / 5


def compute_auxiliary_outputs(model, inputs):
    values = model.prepare_net_inputs(inputs)
    return {"per_vertex": jnp.tanh(values["dxy"]), "track_count": values["track_mask"].sum(axis=1)}


def get_arrays(jets):
    vertices, tracks = jets.collections["sv"], jets.collections["tracks"]
    arrays = jets.p4, vertices.p4, vertices.extras["dxy"], tracks.p4, tracks.extras["quality"]
    return dict(zip(INPUT_NAMES, arrays, strict=True))


@pytest.fixture(scope="module")
def tagger():
    return jetjax.TrainedTagger(Model(Tagger(select_inputs, PooledNet)))


@pytest.fixture(scope="module")
def examples():
    arrays = make_example_arrays(Domain(), Sample(make_jets_with_collections(20)))
    return {name: arrays[name] for name in INPUT_NAMES}


def assert_outputs_match(actual, tagger, jets):
    vertices, tracks = jets.collections["sv"], jets.collections["tracks"]
    assert_allclose(actual["score"], tagger(jets), atol=1e-5)
    assert_allclose(actual["per_vertex"], np.tanh(vertices.extras["dxy"] / 10), atol=1e-5)
    assert_allclose(actual["track_count"], tracks.multiplicity)


@pytest.mark.parametrize("net_only", [False, True])
def test_onnx_has_float_tensors_and_a_length_per_collection(tagger, examples, net_only):
    auxiliary = partial(compute_auxiliary_outputs, tagger.model)
    export = partial(exporter.export_net, description="") if net_only else exporter.export_tagger
    content = export(tagger, examples, auxiliary=auxiliary).content
    onnx.checker.check_model(content)
    session = onnxruntime.InferenceSession(content)
    assert {x.type for x in (*session.get_inputs(), *session.get_outputs())} == {"tensor(float)"}
    assert {x.shape[1] for x in session.get_inputs()} == {"slots", "sv_slots", "tracks_slots"}
    jets = make_jets_with_collections(7, seed=3)
    for vertex_slots in (5, 0):
        vertices = jets.collections["sv"].map_constituents(lambda x, n=vertex_slots: x[:, :n])
        jets.collections["sv"] = vertices
        arrays = select_inputs(jets) if net_only else get_arrays(jets)
        actual = run_onnx(content, {name: np.float32(x) for name, x in arrays.items()})
        assert list(actual) == ["score", "logit", "per_vertex", "track_count"]
        assert_outputs_match(actual, tagger, jets)


def test_onnx_rejects_integers_that_float32_would_round(tagger, examples):
    with pytest.raises(InputError, match=r"tracks\.quality has the integer \d+, but ONNX"):
        exporter.export_tagger(
            tagger, examples | {"tracks.quality": examples["tracks.quality"] + 2**24}
        )


def test_jax_export_has_named_outputs_and_a_length_per_collection(tagger, examples):
    auxiliary = partial(compute_auxiliary_outputs, tagger.model)
    content = stablehlo.serialize_tagger(tagger, examples, 48, auxiliary)
    jets = make_jets_with_collections(19, seed=3)
    actual = jax.export.deserialize(bytearray(content)).call(*get_arrays(jets).values())
    assert_outputs_match(actual, tagger, jets)


def test_jax_export_supports_features_that_need_a_static_collection_length(examples):
    def unroll_vertices(jets):
        dxy = jets.collections["sv"].extras["dxy"]
        return jnp.stack([sum(dxy[:, i] for i in range(dxy.shape[1])), dxy[:, 0]], axis=-1) / 20

    tagger = jetjax.TrainedTagger(
        Model(Tagger(unroll_vertices, lambda rngs: nnx.Linear(2, 1, rngs=rngs)))
    )
    arrays = {name: examples[name][:, :6] for name in INPUT_NAMES[:3]}
    exported = jax.export.deserialize(bytearray(stablehlo.serialize_tagger(tagger, arrays, 8)))
    assert_allclose(exported.call(*arrays.values()), tagger(build_jets(arrays)), atol=1e-5)


@pytest.mark.slow
def test_trained_run_exports_only_the_collection_fields_that_it_reads(tmp_path):
    sample = Sample(make_jets_with_collections(120), np.arange(120) % 2, radius=0.8)
    definition = Tagger(select_inputs, PooledNet, batch_size=32, epochs=1)
    run = jetjax.train(definition, sample, tmp_path / "run")
    path = jetjax.export(run, tmp_path / "tagger.onnx")
    assert list(json.loads((tmp_path / "tagger.onnx.json").read_text())["inputs"]) == INPUT_NAMES
    arrays = {name: np.float32(x) for name, x in get_arrays(sample.jets).items()}
    expected = jetjax.predict(run, sample)["score"]
    assert_allclose(run_onnx(path.read_bytes(), arrays)["score"], expected, atol=1e-5)
