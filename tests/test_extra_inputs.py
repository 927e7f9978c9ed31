"""`extra_inputs` and `collections`, from fitting them to exporting a tagger that uses them."""

import json
import pickle
import re
import shlex
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import jetjax
from jetjax import InputError, Jets, Sample
from jetjax.data.jet_collections import Collections
from jetjax.taggers.input_fitting import fit_inputs
from tests.commands import call_cli
from tests.small_taggers import SMALL_OPTIONS
from tests.toys import make_toy_jets

JET_COUNT = 480
PAIR_TAGGERS = "2pcnn", "2pcnn-full", "2pcnn-plus"


def make_sample(labelled_input=None, count=JET_COUNT, seed=0):
    """Generate jets in which only `labelled_input` depends on the label."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    jets = make_toy_jets(count, slots=12, seed=seed)

    def get_signal_mask(name):
        return (labels[:, None] == 1) & (name == labelled_input)

    shape = jets.mask.shape
    # The offset and scale defeat a net without standardization. Both classes have mean quality 3.
    timing = 5000 + 100 * (rng.normal(size=shape) + 2 * get_signal_mask("timing"))
    quality = 3 + rng.choice([-1, 1], shape) * np.where(get_signal_mask("quality"), 1, 3)
    pt = rng.uniform(10, 30, (count, 4)) * (np.arange(4) < rng.integers(1, 4, (count, 1)))
    eta, phi = (x[:, None] + rng.normal(0, 0.1, pt.shape) for x in (jets.eta, jets.phi))
    dxy = rng.normal(size=pt.shape) + 6 * get_signal_mask("sv")
    extras = {"dxy": dxy.astype("f"), "ntracks": rng.integers(2, 5, pt.shape, np.int32)}
    jets = replace(
        jets,
        extras={"timing": timing.astype("f"), "quality": quality.astype(np.int32)},
        collections=Collections(sv=Jets.from_ptetaphim(pt, eta, phi, 2.0, extras=extras)),
    )
    per_jet = {"rho": rng.uniform(10, 40, count).astype("f")}
    return Sample(jets, labels, radius=0.8, per_jet=per_jet, name="toys")


def replace_extra(sample, name, index, value):
    values = sample.jets.extras[name].copy()
    values[index] = value
    return sample.replace(jets=replace(sample.jets, extras=sample.jets.extras | {name: values}))


def run_onnx(path, jets):
    onnxruntime = pytest.importorskip("onnxruntime")
    arrays = {"p4": jets.p4, **jets.extras, **jets.per_jet}
    for name, entries in jets.collections.items():
        arrays |= {f"{name}.{x}": y for x, y in ({"p4": entries.p4} | entries.extras).items()}
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {x.name: arrays[x.name].astype("f") for x in session.get_inputs()})[0]


def test_statistics_cover_only_real_constituents():
    sample = make_sample(count=60)
    jets, sv = sample.jets, sample.jets.collections["sv"]
    pt = np.hypot(jets.p4[..., 0], jets.p4[..., 1])[jets.mask]
    rho = np.repeat(sample.per_jet["rho"], jets.multiplicity)
    expected = {
        "timing": jets.extras["timing"][jets.mask],
        "maximum(log(pt), 2) * rho": np.maximum(np.log(pt), 2) * rho,
        "quality:number": jets.extras["quality"][jets.mask],
        "sv.dxy / num(sv.pt)": (sv.extras["dxy"] / sv.multiplicity[:, None])[sv.mask],
    }
    fitted = fit_inputs(sample, list(expected), ["sv"])["extra_inputs"]
    for entry, values in zip(fitted, expected.values(), strict=False):
        *_, kind, mean, std = entry.split(":")
        assert kind == "number"
        actual = float(mean), float(std)
        np.testing.assert_allclose(actual, (values.mean(), values.std()), atol=1e-3 * values.std())


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("quality", "quality:category:0:6"),
        ("charge", "charge:number:"),
        ("charge:category", "charge:category:-1:0:1"),
        ("quality > 2", "quality > 2:number:"),
        ("index", "index:number:"),
        ("index:category", "index:category:0:1:2:"),
        ("mass", "extras.mass:category:0:6"),
        ("hit-count", "`hit-count`:category:0:6"),
        ("timing:number:1:2", "timing:number:1.0:2.0"),
    ],
)
def test_kind_follows_the_dtype_unless_it_is_stated(entry, expected):
    jets = make_sample(count=20).jets
    extras = dict.fromkeys(("mass", "hit-count"), jets.extras["quality"])
    extras["index"] = np.arange(jets.mask.size).reshape(jets.mask.shape)
    sample = Sample(replace(jets, extras=jets.extras | extras))
    options = fit_inputs(sample, [entry])
    assert options["extra_inputs"][0].startswith(expected)
    assert fit_inputs(sample, **options) == options
    with pytest.raises(InputError, match=r"ambiguous; write p4\.mass or extras\.mass"):
        fit_inputs(sample, ["2 * mass"])


def test_collection_mass_is_an_input_only_if_it_varies():
    jets = make_sample(count=20).jets
    fixed, p4 = jets.collections["sv"], jets.collections["sv"].p4 * np.float32([1, 1, 1, 1.1])
    sample = Sample(replace(jets, collections=Collections(a=fixed, b=replace(fixed, p4=p4))))
    entries = fit_inputs(sample, collections=["a", "b"])["extra_inputs"]
    assert re.findall(r"\w\.mass", str(entries)) == ["b.mass"]


def test_reading_a_collection_selects_its_extras():
    def list_extras(*extra_inputs):
        entries = fit_inputs(make_sample(count=20), extra_inputs, ["sv"])["extra_inputs"]
        return re.findall("dxy|ntracks", str(entries))

    assert list_extras() == list_extras("timing") == ["dxy", "ntracks"]
    assert list_extras("sv.ntracks") == ["ntracks"]
    assert list_extras("sv.deta") == []


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("pfn", {"extra_inputs": ["qualty"]}, "reads qualty, which these jets lack; .* quality"),
        ("pfn", {"extra_inputs": ["log(charge)"]}, r"not finite.*nan_to_num\(log\(charge\)\)"),
        ("pfn", {"extra_inputs": ["timing:category"]}, "distinct values, which are integers"),
        ("pfn", {"extra_inputs": ["timing:number:1:0"]}, "positive STD"),
        ("pfn", {"extra_inputs": ["3"]}, "reads no column"),
        ("pfn", {"extra_inputs": [3]}, "must be a list of strings"),
        ("pfn", {"extra_inputs": ["sv.dxy"]}, "requires sv in `collections`"),
        ("pfn", {"extra_inputs": ["sv.dxy * pt"], "collections": ["sv"]}, "reads pt, which is"),
        ("pfn", {"collections": ["tracks"]}, "no collection 'tracks'; they have sv"),
        ("pfn", {"extra_inputs": ["timing"], "sample": None}, "must be fitted"),
        ("2pcnn", {"collections": ["sv"]}, "2pcnn has no option 'collections'"),
        ("nbody", {"extra_inputs": ["timing"]}, "nbody has no option 'extra_inputs'"),
    ],
)
def test_invalid_declaration_is_rejected(name, options, message):
    with pytest.raises(InputError, match=message):
        jetjax.build_model(name, **{"sample": make_sample(count=20)} | options)


@pytest.mark.parametrize(
    "name",
    [
        "efn",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("particlenet", "lgatr", "2pcnn")),
        *(
            pytest.param(name, marks=pytest.mark.release)
            for name in ("pfn", "transformer", "part", *PAIR_TAGGERS[1:])
        ),
    ],
)
def test_scores_depend_on_the_inputs_but_not_on_order_padding_or_buckets(name):
    sample = make_sample(count=8)
    options = {"extra_inputs": ["quality", "timing * rho"]} | SMALL_OPTIONS.get(name, {})
    if name not in PAIR_TAGGERS:
        options["collections"] = ["sv"]
    model = jetjax.build_model(name, sample=sample, **options)
    model.eval()
    compute_outputs = jax.jit(lambda jets: model(jets))

    def pad_entries(jets):  # with NaN, which the mask must hide
        def pad_array(x):
            widths = [(0, 0), (0, 3)] + [(0, 0)] * (x.ndim - 2)
            return np.pad(x, widths, constant_values=np.nan if x.dtype.kind == "f" else 0)

        return jets.map_constituents(pad_array)

    def reverse_entries(jets):
        return jets.map_constituents(lambda x: x[:, ::-1])

    def replace_vertices(vertices):
        return replace(jets, collections=Collections(sv=vertices))

    jets = sample.jets
    vertices = jets.collections["sv"]
    expected = compute_outputs(jets)
    assert np.isfinite(expected).all()
    reordered = reverse_entries(replace_vertices(reverse_entries(vertices)))
    np.testing.assert_allclose(compute_outputs(reordered), expected, atol=1e-4)
    buckets = (4, int(np.sort(sample.sizes)[3])), (4, jets.slots)
    padded = replace(replace_vertices(pad_entries(vertices)), buckets=buckets)
    np.testing.assert_allclose(compute_outputs(padded), expected, atol=1e-4)

    changed = [replace_extra(sample, x, np.s_[:], 6).jets for x in ("timing", "quality")]
    if name not in PAIR_TAGGERS:
        changed.append(replace_vertices(vertices.where(False)))
    for changed_jets in changed:
        assert (abs(compute_outputs(changed_jets) - expected).max(axis=1) > 1e-5).all()
    outputs = compute_outputs(replace_extra(sample, "timing", (2, 0), np.inf).jets)
    assert np.isnan(outputs).any(axis=1).tolist() == [row == 2 for row in range(8)]


def test_gradient_flows_through_expressions_and_collections(x64):
    sample = make_sample(count=4)
    options = {"extra_inputs": ["log(pt / jet_pt) * timing", "quality"], "collections": ["sv"]}
    model = jetjax.build_model("efn", sample=sample, **options)
    jets = jax.tree.map(lambda x: x.astype(float) if x.dtype == "f" else x, sample.jets)
    vertices, rng = jets.collections["sv"], np.random.default_rng(0)
    directions = [rng.normal(size=x.mask.shape) for x in (jets, vertices)]

    def sum_outputs(steps):
        shifted = [
            x.shifted(log_pt=step * direction)
            for x, step, direction in zip((jets, vertices), steps, directions, strict=True)
        ]
        return model(replace(shifted[0], collections=Collections(sv=shifted[1]))).sum()

    compute = jax.jit(jax.value_and_grad(sum_outputs))
    differences = [(compute(x)[0] - compute(-x)[0]) / 2e-7 for x in 1e-7 * np.eye(2)]
    assert np.abs(differences).min() > 1e-4
    np.testing.assert_allclose(compute(np.zeros(2))[1], differences, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "labelled_input", "options"),
    [
        pytest.param("2pcnn", "quality", {"extra_inputs": ["quality"]}, marks=pytest.mark.release),
        ("pfn", "timing", {"extra_inputs": ["timing"]}),
        pytest.param("particlenet", "sv", {"collections": ["sv"]}, marks=pytest.mark.release),
    ],
)
def test_tagger_learns_from_its_only_informative_input(name, labelled_input, options, tmp_path):
    options = options | SMALL_OPTIONS.get(name, {}) | {"epochs": 8, "learning_rate": 0.01}
    run = jetjax.train(name, make_sample(labelled_input), tmp_path / "run", **options)
    sample = make_sample(labelled_input, count=64, seed=1)
    scores = jetjax.predict(run, sample)["score"]
    assert jetjax.metrics.roc_auc(scores, sample.labels) > 0.95
    reopened = pickle.loads(pickle.dumps(jetjax.load_tagger(run.folder)))
    np.testing.assert_allclose(jetjax.compute(reopened, sample), scores, atol=1e-6)
    exported = jetjax.export(run.folder, tmp_path / "tagger.onnx")
    np.testing.assert_allclose(run_onnx(exported, sample.jets), scores, atol=1e-4)
    jetjax.export(run.folder, tmp_path / "net.onnx", net_only=True)  # it verifies the file


@pytest.fixture(scope="module")
def flow_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("flow")
    store = jetjax.save(make_sample("sv", count=200), directory / "store")
    options = {"extra_inputs": ["quality", "timing * rho"], "collections": "sv", "epochs": 2}
    return jetjax.train("pfn", store, directory / "run", **options)


@pytest.mark.slow
def test_predict_reports_missing_invalid_and_unknown_values(flow_run, caplog):
    sample = make_sample(count=20, seed=1)
    with pytest.raises(InputError, match=r"toys: .*reads timing, which these jets lack"):
        jetjax.predict(flow_run, sample.only(["quality", "sv"]))
    with pytest.raises(InputError, match="no collection 'sv'"):
        jetjax.predict(flow_run, sample.only(["quality", "timing"]))
    with pytest.raises(InputError, match=r"jet 7: the input 'timing \* rho' is not finite"):
        jetjax.predict(flow_run, replace_extra(sample, "timing", (7, 1), np.nan))
    expected = jetjax.predict(flow_run, sample)["extrapolated"]
    assert not expected[3]
    expected[3] = True
    sample = replace_extra(sample, "quality", (3, 0), 9)
    assert (jetjax.predict(flow_run, sample)["extrapolated"] == expected).all()
    assert "1 of 20 jets have a category of quality" in caplog.text
    caplog.clear()
    jetjax.compute(flow_run.tagger, sample)
    assert "values outside quality:category:0:6" in caplog.text


@pytest.mark.release
def test_settings_file_repeats_the_run_and_init_inherits_the_inputs(flow_run, tmp_path):
    settings = jetjax.read_settings(flow_run.folder / "settings.toml")
    assert settings["extra_inputs"] == ["quality", "timing * rho"]
    assert jetjax.train(**settings, out=flow_run.folder).history == flow_run.history
    sample = make_sample("sv", count=200, seed=2)
    settings |= {"data": sample, "init": flow_run}
    tuned = jetjax.train(**settings | {"freeze": True}, out=tmp_path / "tuned")
    assert jetjax.Run(tuned).record.options == jetjax.Run(flow_run).record.options
    with pytest.raises(InputError, match="but the `init` run has"):
        jetjax.train(**settings | {"extra_inputs": ["timing"]}, out=tmp_path / "other")
    gradients = jetjax.explain(tuned, make_sample(count=20, seed=3)).saliency.log_pt
    assert np.isfinite(gradients).all()
    assert gradients.any()


@pytest.mark.release
def test_manual_trains_and_exports_a_tagger_from_pfnano(shared, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[1] / "docs/inputs.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    Path("pfnano.root").symlink_to(shared / "root/pfnano_rntuple.root")
    for line in re.findall(r"^jetjax \w+ .*", page, re.MULTILINE):
        if line.startswith("jetjax train"):  # the file has 24 jets, and each split needs 5
            line += " --epochs 1 --val-fraction 0.4 --test-fraction 0.4"
            line += "".join(
                f" --option {name}={json.dumps(x)}" for name, x in SMALL_OPTIONS["part"].items()
            )
        exit_status, _, stderr = call_cli(capsys, *shlex.split(line)[1:])
        assert exit_status == 0, (line, stderr)
    inputs = json.loads(Path("vertices.onnx.json").read_text())["inputs"]
    assert inputs.keys() >= {"PFCands_trkQuality", "d0val", "sv.p4", "sv.dxysig"}
    predictions = pytest.importorskip("uproot").open("scores.root")["jets"]["prediction"].array()
    actual = run_onnx("vertices.onnx", jetjax.load("data/pfnano").jets)
    np.testing.assert_allclose(actual, predictions, rtol=1e-3)
    jetjax.export("runs/vertices", "net.onnx", net_only=True)
