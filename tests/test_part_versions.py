"""Versions 2 and 3 of ParT in training. `test_weaver.py` compares their logits with weaver's."""

import json
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jetjax
from jetjax import nets
from jetjax.nets import GatedBlock
from jetjax.pretrained.weaver_weights import convert_state_dict
from tests import weaver_files
from tests.test_buckets import BUCKETS, OPTIONS, compute_step, make_batch
from tests.test_export import run_onnx
from tests.toy_collections import make_jets_with_collections


def test_version_1_records_the_options_of_earlier_releases():
    options = jetjax.named_tagger("part").options
    assert options["pair_activation"] is True
    assert not options.keys() & {"version", "pair_embedding"}
    options = jetjax.named_tagger("part", version="3").options
    assert (options["version"], options["pair_activation"]) == (3, False)
    with pytest.raises(jetjax.InputError, match="version cannot be 4"):
        jetjax.named_tagger("part", version=4)


@pytest.mark.slow
def test_initial_weights_have_the_scales_of_weavers():
    with np.load(weaver_files.FIXTURE) as saved:
        arrays = json.loads(saved["initial"].item()).items()
    weaver = convert_state_dict({name: np.full(shape, rms) for name, (shape, rms) in arrays})
    weights = jetjax.build_model("part", **weaver.options).get_weights()
    assert len(weights) == len(weaver.arrays)
    for name, expected in weaver.arrays.items():
        actual = weights[f"net-{name.replace('.', '-')}"]
        tolerance = 4 / np.sqrt(actual.size) if actual.ndim > 1 else 0  # 4 sigma or more
        assert_allclose(np.sqrt(np.mean(actual**2)), expected.flat[0], tolerance, err_msg=name)


def test_drop_path_skips_each_branch_for_whole_jets_independently():
    block = GatedBlock(4, 1, 1, drop_path=0.25, use_bias=False, rngs=nnx.Rngs(0))
    particles = np.tile(np.random.default_rng(0).normal(size=(1, 3, 4)).astype("f"), (4000, 1, 1))
    bias = nets.make_attention_bias(np.ones((4000, 3), bool))

    @nnx.jit
    def compute_update(block):
        return (block(particles, bias) - particles).reshape(4000, -1)

    updates = compute_update(block)
    _, counts = np.unique(np.round(updates, 3), axis=0, return_counts=True)
    assert_allclose(sorted(counts / 4000), [1 / 16, 3 / 16, 3 / 16, 9 / 16], atol=0.025)
    assert not np.array_equal(updates, compute_update(block))
    block.narrow.kernel[...] *= 0  # the remaining branch is unbiased
    mean = compute_update(block).mean(axis=0)
    block.eval()
    assert_allclose(mean, compute_update(block)[0], rtol=0.03)


@pytest.mark.slow
def test_buckets_and_back_end_change_no_gradient_of_version_3(x64):
    model = jetjax.build_model("part", **OPTIONS["part"], version=3)
    for _, module in nnx.iter_modules(model):
        if isinstance(module, GatedBlock):
            module.drop_path.rate = 0.4  # so that some of five jets are affected
    jets, weights = make_batch(float)[np.array([0, 1, 3, 4, 5, 2])], np.array([1.0, 2, 3, 4, 5, 0])
    actual = compute_step(model, replace(jets, buckets=BUCKETS), weights, "cpu")
    expected = compute_step(model, jets[:5], weights[:5], "cuda")
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(expected))
    chex.assert_trees_all_close(actual, expected, rtol=1e-8, atol=1e-9)


@pytest.mark.release
def test_version_3_has_extra_inputs_auxiliary_targets_and_every_command(tmp_path):
    jets = make_jets_with_collections(300)
    per_jet = {"true_mass": np.asarray(jets.mass)}
    sample = jetjax.Sample(jets, np.arange(300) % 2, radius=0.8).replace(per_jet=per_jet)
    inputs = {"extra_inputs": ["charge", "sv.dxy"], "collections": ["sv"]}
    settings = OPTIONS["part"] | inputs | {"version": 3, "auxiliary_targets": ["true_mass"]}
    run = jetjax.train("part", sample, tmp_path / "run", epochs=1, **settings)
    repeated = jetjax.read_settings(tmp_path / "run/settings.toml")
    assert jetjax.train(data=sample, out=tmp_path / "run", **repeated).metrics == run.metrics
    others = jetjax.Sample(make_jets_with_collections(200, seed=5), np.arange(200) % 2, radius=0.8)
    table = jetjax.predict(run, others)
    assert np.isfinite(table["prediction_true_mass"]).all()
    (point,) = jetjax.calibrate(run, others, tmp_path / "points", mistag=[0.2]).task.points
    assert_allclose((table["logit"][::2] > point.cut).mean(), 0.2, atol=0.02)
    assert jetjax.explain(run, others[:8]).saliency.log_pt.any()
    path = jetjax.export(run, tmp_path / "net.onnx")
    vertices = others.jets.collections["sv"]
    arrays = {"p4": others.jets.p4, "charge": others.jets.charge}
    arrays |= {"sv.p4": vertices.p4, "sv.dxy": vertices.extras["dxy"]}
    assert_allclose(run_onnx(path, arrays)["score"], table["score"], atol=1e-4)
