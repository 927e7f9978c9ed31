"""Importing weaver's weights and configs, and loading the published models by name."""

import functools
import http.server
import logging
import shutil
import threading

import jax
import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax.pretrained import published
from jetjax.pretrained.torch_state import read_state_dict
from jetjax.pretrained.weaver_config import read_config
from jetjax.pretrained.weaver_options import read_network_options
from jetjax.runs.run import open_run
from tests import weaver_files as files
from tests.commands import call_cli
from tests.toys import make_toy_jets, shuffle_constituents

FLOAT64_MASS = {"precise_pair_mass": True}  # the fixture's logits are from weaver in float64
CUSTOM_OPTIONS = {
    "activation": "relu",
    "head_activation": "gelu",
    "remove_self_pair": True,
    "block_ids_with_attn_mask": (0, 3),
}


def import_case(directory, case, **options):
    weights = files.save_state(directory / "net.pt", files.load_reference(case)[0])
    config = files.save_config(directory / "data.yaml")
    return jetjax.import_weaver(
        weights, config, directory / "run", options=options, as_published=True
    )


@pytest.fixture(scope="module")
def small_run(tmp_path_factory):
    return import_case(tmp_path_factory.mktemp("small"), "particlenet", neighbours=5)


@pytest.fixture
def local_models(shared, monkeypatch):
    monkeypatch.setenv("JETJAX_MODELS", str(shared / "weaver"))


@pytest.mark.parametrize(
    "inputs", ["full", *(pytest.param(x, marks=pytest.mark.release) for x in ("kin", "kinpid"))]
)
def test_published_logits_match_weaver_in_any_constituent_order(shared, local_models, inputs):
    jets = jetjax.load(shared / "jets/JetClassII_example.parquet").replace(per_jet={}).padded(96)
    tagger = jetjax.load_tagger(f"particlenet-{inputs}")
    expected = np.load(shared / "weaver/JetClassII_example_logits.npz")[inputs]
    for ordering in (jets, shuffle_constituents(jets)[0]):
        assert_allclose(tagger.logit(ordering), expected, rtol=0, atol=1e-3)
    config = read_config(shared / f"weaver/JetClass_{inputs}.yaml")
    assert (config.tagger_options["inputs"], config.classes) == (inputs, tagger.classes)


def test_importing_published_weights_gives_the_published_model(
    shared, local_models, capsys, tmp_path
):
    weights = shared / "weaver/ParticleNet_full.pt"
    config = shared / "weaver/JetClass_full.yaml"
    assert call_cli(capsys, "import-weaver", weights, "--config", config, "--out", tmp_path)[0] == 0
    run = jetjax.Run(tmp_path)
    expected = open_run("particlenet-full")
    assert run.hash_weights() == expected.hash_weights()
    assert (run.classes, run.tagger.radius) == (expected.classes, 0.8)
    assert run.get_tagger_definition().options == expected.record.options


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("part", {}),
        ("small_part", {}),
        ("old_part", {"pair_activation": False}),
        ("custom_part", CUSTOM_OPTIONS),
        ("part_v2", {}),
        ("plain_part_v3", {"heads": 3}),
    ],
)
def test_part_logits_match_weaver(tmp_path, case, options):
    options = options | FLOAT64_MASS
    _, p4, expected = files.load_reference(case)
    jets = shuffle_constituents(jetjax.Jets.from_p4(p4))[0]
    assert_allclose(import_case(tmp_path, case, **options).tagger.logit(jets), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("vertex_part", FLOAT64_MASS),
        ("vertex_part_v3", FLOAT64_MASS),
        ("vertex_particlenet", {"neighbours": "5,3", "use_counts": "false"}),
    ],
)
def test_config_with_own_variables_and_vertices_matches_weaver(tmp_path, case, options):
    state, p4, expected = files.load_reference(case)
    paths = files.save_state(tmp_path / "w.pt", state), files.save_vertex_config(tmp_path / "c")
    jetjax.import_weaver(*paths, tmp_path / "run", options=options, as_published=True)
    tagger = jetjax.load_tagger(tmp_path / "run")
    assert_allclose(tagger.logit(files.make_vertex_jets(p4)), expected, atol=1e-4)
    with pytest.raises(jetjax.InputError, match=r"\bsv\b|puppi"):
        tagger.logit(jetjax.Jets.from_p4(p4))


@pytest.mark.slow
def test_interleaved_heads_with_current_names_match_weaver(tmp_path):
    state, p4, expected = files.load_reference("old_part")
    state = {name.replace("in_proj_", "in_proj."): x for name, x in state.items()}
    paths = files.save_state(tmp_path / "w.pt", state), files.save_config(tmp_path / "c.yaml")
    options = {"pair_activation": "false", "interleave_heads": "true"} | FLOAT64_MASS
    run = jetjax.import_weaver(*paths, tmp_path / "run", options=options, as_published=True)
    assert_allclose(run.tagger.logit(jetjax.Jets.from_p4(p4)), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("checkpoint", "config", "option"),
    [
        ("qg_pn", "qg_etarel", "use_counts=true"),
        pytest.param("qg_pn_no_counts", "qg", "use_counts=false", marks=pytest.mark.release),
        pytest.param("qg_pn_k16_k8", "qg", "neighbours=16,8", marks=pytest.mark.release),
        pytest.param("qg_part_relu", "qg", "activation=relu", marks=pytest.mark.release),
        ("qg_part_no_self_pair", "qg", "remove_self_pair=true"),
        *(
            pytest.param(f"qg_part_{x}", "qg", "activation=gelu", marks=pytest.mark.release)
            for x in ("v2", "plain")
        ),
        ("qg_part_v3", "qg", "activation=gelu"),
    ],
)
def test_trained_checkpoint_matches_weaver(shared, capsys, tmp_path, checkpoint, config, option):
    directory = shared / "layouts"
    jets, scores = directory / "qg300.npz", directory / "qg300_weaver_scores.npz"
    command = ["import-weaver", directory / f"{checkpoint}.pt", "--out", tmp_path / "run"]
    command += ["--config", directory / f"{config}.yaml", "--radius", "0.4", "--option", option]
    command += ["--jets", jets, "--scores", scores, "--score-column", checkpoint]
    assert call_cli(capsys, *command)[0] == 0
    actual = jetjax.predict(tmp_path / "run", jets)["score"]
    assert_allclose(actual, np.load(scores)[checkpoint], rtol=0, atol=1e-3)


def test_undetermined_options_require_confirmation_or_matching_scores(tmp_path):
    state, p4, logits = files.load_reference("particlenet")
    paths = files.save_state(tmp_path / "w.pt", state), files.save_config(tmp_path / "c.yaml")
    with pytest.raises(jetjax.InputError, match="options neighbours=16, use_counts=True, whose"):
        jetjax.import_weaver(*paths, tmp_path / "run")
    probabilities = np.tile(jax.nn.softmax(logits), (2, 1))
    with uproot.recreate(tmp_path / "pred.root") as file:
        columns = {f"score_label_{x}": probabilities[:, i] for i, x in enumerate("abc")}
        file.mktree("Events", columns)
    sample = jetjax.Sample(jetjax.Jets.from_p4(np.tile(p4, (2, 1, 1))))
    reference = {"jets": sample, "scores": tmp_path / "pred.root"}
    with pytest.raises(
        jetjax.InputError, match=r"pred\.root: differs .* on 16 jets.*neighbours=16"
    ):
        jetjax.import_weaver(*paths, tmp_path / "run", **reference)
    assert not (tmp_path / "run").exists()
    run = jetjax.import_weaver(*paths, tmp_path / "run", options={"neighbours": 5}, **reference)
    assert run.record.options["neighbours"] == 5


def test_head_count_is_an_option_only_if_the_weights_lack_it(tmp_path):
    state = files.load_reference("plain_part_v3")[0]
    paths = files.save_state(tmp_path / "w.pt", state), files.save_config(tmp_path / "c.yaml")
    with pytest.raises(
        jetjax.InputError, match="activation=gelu, head_activation=relu, heads=8, w"
    ):
        jetjax.import_weaver(*paths, tmp_path / "run")
    with pytest.raises(jetjax.InputError, match="has heads=3, not 2"):
        import_case(tmp_path, "part_v2", heads=2)


def test_network_config_determines_options_without_being_run(tmp_path):
    state = files.load_reference("particlenet")[0]
    paths = files.save_state(tmp_path / "w.pt", state), files.save_config(tmp_path / "c.yaml")
    network = tmp_path / "network.py"
    network.write_text(
        "raise SystemExit\n"
        "def get_model(data_config, **kwargs):\n"
        "    k = kwargs.get('k', 5)\n"
        "    conv_params = [(k, (6, 8)), (3, (8,))]\n"
        "    return Net(conv_params=conv_params, use_counts=kwargs.get('use_counts', False))\n"
    )
    options = jetjax.import_weaver(*paths, tmp_path / "run", network=network).record.options
    assert (tuple(options["neighbours"]), options["use_counts"]) == ((5, 3), False)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("dict(num_heads=4)", {"pair_activation": False, "activation": "gelu", "heads": 4}),
        ("c = {'num_heads': 8}\nc['activation'] = 'relu'", {"activation": "relu"}),
        ("dict(num_heads=8, fc_params=[(n, 0.1, 'gelu')])", {"head_activation": "gelu"}),
        ("dict(num_heads=8, activation=choose())", {"activation": None}),
        ("dict(num_heads=8, block_params=choose())", {"activation": None}),
        ("a = 'relu'\nif x: a = 'gelu'\ndict(num_heads=8, activation=a)", {"activation": None}),
        ("a = [a, a]\ndict(num_heads=8, remove_self_pair=a)", {"remove_self_pair": None}),
        ("from base import get_model", {"activation": None, "pair_activation": None}),
    ],
)
def test_network_config_gives_only_values_that_are_certain(tmp_path, source, expected):
    (tmp_path / "network.py").write_text(source)
    options = read_network_options(tmp_path / "network.py", "part")
    assert {name: options.get(name) for name in expected} == expected


def test_predict_matches_weaver_and_counts_truncated_constituents(small_run, caplog):
    _, p4, expected = files.load_reference("particlenet")
    jets = jetjax.Jets.from_p4(p4)
    cut_counts = np.maximum(jets.multiplicity - files.PARTICLES, 0)
    with caplog.at_level(logging.WARNING, "jetjax"):
        table = jetjax.predict(small_run, jetjax.Sample(jets))
    assert_allclose(np.transpose([table[f"logit_{x}"] for x in "abc"]), expected, atol=1e-5)
    assert_array_equal(table["constituents_cut"], cut_counts)
    assert f"{np.count_nonzero(cut_counts)} of 8 jets have over 20 constituents" in caplog.text


@pytest.mark.parametrize(
    ("labels", "signal", "output"),
    [(["jet_isTop", "jet_isQCD"], None, 0), (["b", "c"], "c", 1), (["b", "c"], "b", 0)],
)
def test_signal_output_of_binary_net_is_moved_last(tmp_path, labels, signal, output):
    state = files.load_reference("particlenet")[0]
    state |= {name: state[name][:2] for name in ("mod.fc.2.weight", "mod.fc.2.bias")}
    paths = files.save_state(tmp_path / "w.pt", state), files.save_config(tmp_path / "c", labels)
    tagger = jetjax.import_weaver(*paths, tmp_path / "run", signal=signal, as_published=True).tagger
    assert tagger.classes[1] == labels[output].removeprefix("jet_is")
    output_layer = tagger.net.head.layers[-1]
    assert_array_equal(output_layer.kernel[:, 1], state["mod.fc.2.weight"][output])
    assert output_layer.bias[1] == state["mod.fc.2.bias"][output]


def test_pickle_with_disallowed_global_is_rejected(tmp_path):
    marker = tmp_path / "made"
    code = b"cos\nmkdir\n(V" + str(marker).encode() + b"\ntR"
    with pytest.raises(jetjax.InputError, match=r"refers to 'os\.mkdir', which is not allowed"):
        read_state_dict(files.save_pickle(tmp_path / "w.pt", {"w": code}, {}))
    assert not marker.exists()


def test_tensor_views_are_read_and_bounds_checked(tmp_path):
    def read_view(*layout):
        entries = {"w": files.pickle_tensor("0", *layout)}
        storages = {"0": np.arange(8, dtype="f4")}
        return read_state_dict(files.save_pickle(tmp_path / "w.pt", entries, storages))["w"]

    assert_array_equal(read_view((3, 2), (1, 3), 2), [[2, 5], [3, 6], [4, 7]])
    for layout in [((3, 2), (1, 3), 3), ((2,), (-1,), 0), ((10**12,), (0,), 0)]:
        with pytest.raises(jetjax.InputError, match="damaged"):
            read_view(*layout)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mod.blocks.0.attn.q_norm.weight": np.ones(2)}, "has 'blocks.0.attn.q_norm.weight', wh"),
        ({"mod.blocks.1.w_resid": None}, "lacks 'blocks.1.w_resid'"),
        ({"mod.cls_token": None}, "is neither ParticleNet nor ParT"),
        ({"mod.norm.bias": np.ones(3)}, r"norm-bias has shape \(3,\), but .* \(12,\)"),
        ({"mod.blocks.0.attn.in_proj.bias": np.ones(4)}, "damaged"),
        ({"mod.norm.bias": np.full(12, np.nan)}, "'norm.bias' holds a weight that is not finite"),
        ({"mod.fc.1.bias": np.ones(4)}, "4 inputs and 4 outputs, but .* 4 inputs and 3 classes"),
    ],
)
def test_unsupported_weights_are_rejected(tmp_path, overrides, message):
    state = files.load_reference("small_part")[0] | overrides
    state = {name: x.astype("f4") for name, x in state.items() if x is not None}
    paths = files.save_state(tmp_path / "w.pt", state), files.save_config(tmp_path / "c.yaml")
    with pytest.raises(jetjax.InputError, match=rf"w\.pt: .*{message}"):
        jetjax.import_weaver(*paths, tmp_path / "run", as_published=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"features": ["x + 1"]}, "is not the name of a branch"),
        (
            {"new_variables": files.FORMULAS | {"ln_pt": "print(part_px)"}},
            "unknown function 'print'",
        ),
        ({"new_variables": files.FORMULAS | {"ln_pt": "np.log(ln_pt)"}}, "'ln_pt' is circular"),
        (
            {"new_variables": files.FORMULAS | {"part_deta": "-part_dphi"}},
            "pf_points must be the offsets",
        ),
        ({"new_variables": files.FORMULAS | {"part_mask": "part_px > 1"}}, "pf_mask must be"),
        (
            {
                "new_variables": files.FORMULAS
                | {"ln_pt": "x0"}
                | {f"x{i}": f"x{i + 1} * x{i + 1}" for i in range(18)}
            },
            "expands to more than",
        ),
        ({"preprocess": {"method": "auto"}}, "give weaver's .auto.yaml"),
        ({"inputs": {"sv_features": {"length": 4, "vars": ["x"]}}}, "has the inputs sv_features"),
        ({"inputs": None}, "is not a weaver data config"),
        ({"labels": ["a", "a"]}, "two or more classes, each once"),
    ],
)
def test_unsupported_config_is_rejected(tmp_path, overrides, message):
    with pytest.raises(jetjax.InputError, match=message):
        read_config(files.save_config(tmp_path / "c.yaml", **overrides))


def test_yaml_object_tags_and_swapped_files_are_rejected(tmp_path):
    config = tmp_path / "c.yaml"
    weights = files.save_state(tmp_path / "w.pt", {})
    config.write_text(f"inputs: !!python/object/apply:os.mkdir [{tmp_path / 'made'}]")
    with pytest.raises(jetjax.InputError, match="cannot be read as YAML"):
        read_config(config)
    assert not (tmp_path / "made").exists()
    with pytest.raises(jetjax.InputError, match="is not a weaver data config"):
        read_config(weights)
    with pytest.raises(jetjax.InputError, match="is not a zip file"):
        read_state_dict(config)


@pytest.mark.parametrize(
    ("definitions", "expected"),
    [
        ({"jet_isQ": "label", "jet_isG": "1-label"}, "Q"),
        ({"jet_isQ": "label == 0", "jet_isG": "label == 1"}, "G"),
        ({"jet_isQ": "1 - jet_isG"}, "G"),
        ({}, None),
    ],
)
def test_positive_class_is_the_one_with_label_1(tmp_path, definitions, expected):
    new_variables = files.FORMULAS | definitions
    path = files.save_config(tmp_path / "c", ["jet_isQ", "jet_isG"], new_variables=new_variables)
    assert read_config(path).positive_class == expected


def test_fitted_scaling_overrides_inline_scaling(tmp_path):
    params = {"ln_pt": {"center": 1.5, "scale": 2, "min": -3, "max": 3, "length": 20}}
    path = files.save_config(tmp_path / "c.yaml", preprocess={"params": params})
    assert read_config(path).lists[0].variables[0] == ("jetclass.pt_log", 1.5, 2, -3, 3)


def test_download_is_verified_and_cached(shared, monkeypatch, tmp_path):
    served = tmp_path / "served"
    served.mkdir()
    shutil.copy(shared / "weaver/ParticleNet_kin.pt", served)
    shutil.copy(shared / "weaver/ParticleNet_kin.pt", served / "ParticleNet_full.pt")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    monkeypatch.delenv("JETJAX_MODELS", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path / "cache")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setattr(published, "BASE_URL", f"http://127.0.0.1:{server.server_port}/")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            jetjax.load_tagger("particlenet-kin")
            (served / "ParticleNet_kin.pt").unlink()
            assert jetjax.load_tagger("particlenet-kin").classes[8] == "Tbqq"
            for name, cause in (("full", "checksum mismatch"), ("kinpid", "HTTPError")):
                with pytest.raises(jetjax.InputError, match=f"{cause}.*JETJAX_MODELS"):
                    jetjax.load_tagger(f"particlenet-{name}")
        finally:
            server.shutdown()
    assert [x.name for x in (tmp_path / "cache/models").iterdir()] == ["ParticleNet_kin.pt"]
    monkeypatch.setenv("JETJAX_MODELS", str(served))
    for name, cause in (("full", "is not the published file"), ("kin", "no such file")):
        with pytest.raises(jetjax.InputError, match=cause):
            jetjax.load_tagger(f"particlenet-{name}")


def test_existing_directory_takes_precedence_over_published_name(
    small_run, local_models, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(small_run, "particlenet-kin")
    assert jetjax.load_tagger("particlenet-kin").classes == ("a", "b", "c")
    with pytest.raises(jetjax.InputError, match="is not a jetjax run"):
        jetjax.load_tagger("runs/particlenet-full")


def test_export_takes_pdg_ids_and_impact_parameters(tmp_path):
    features = ["ln_pt", "part_isMuon", "part_d0val", "part_dzerr"]
    weights = files.save_state(tmp_path / "w.pt", files.load_reference("particlenet")[0])
    config = files.save_config(tmp_path / "c.yaml", features=features)
    run = jetjax.import_weaver(weights, config, tmp_path / "run", as_published=True)
    toys = make_toy_jets(5)
    pdg_ids = np.where(toys.p4[..., 3] > 20, 13, 211).astype(np.int32)
    tracks = np.random.default_rng(0).random((4, *pdg_ids.shape), np.float32)
    extras = dict(zip(("d0val", "d0err", "dzval", "dzerr"), tracks, strict=True))
    jets = jetjax.Jets.from_p4(toys.p4, charge=toys.charge, pdg_id=pdg_ids, extras=extras)
    content = jetjax.export(run, tmp_path / "net.jax", slots=24).read_bytes()
    arguments = jets.p4, jets.charge, pdg_ids, extras["d0val"], extras["dzerr"]
    actual = jax.export.deserialize(bytearray(content)).call(*arguments)
    assert_allclose(actual, run.tagger(jets), atol=1e-6)


@pytest.mark.release
def test_imported_weights_can_be_explained_and_fine_tuned(small_run, toys, tmp_path):
    jetjax.explain(small_run, toys, tmp_path / "report", jets=16)
    assert (tmp_path / "report/report.html").exists()
    run = jetjax.train(
        "particlenet", toys, tmp_path / "run", init=small_run, learning_rate=0.02, epochs=5
    )
    assert run.metrics["auc"] > 0.8
    assert_array_equal(run.tagger.net.norm.mean[...], small_run.tagger.net.norm.mean[...])
