"""`calibrate` and `--decorrelate`, on jets whose mass is correlated with their class."""

from functools import partial

import jax
import numpy as np
import onnxruntime
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, plots
from jetjax.losses import distance_correlation
from jetjax.tasks.quantile_splines import QuantileData, fit_quantile
from tests.commands import call_cli
from tests.toys import make_toy_jets

TAGGER = jetjax.Tagger(
    jax.jit(lambda jets: jax.numpy.stack([jets.mass, jets.pt, jets.per_jet["hint"]], axis=-1)),
    lambda rngs: jetjax.nets.DenseNet(3, [16], rngs=rngs),
    learning_rate=0.02,
    epochs=15,
)


def make_sample(count, seed, labels=(0, 1)):
    """Generate jets with a column `hint` that separates the classes independently of mass."""
    labels = np.resize(labels, count)
    rng = np.random.default_rng(seed)
    jets = make_toy_jets(count, slots=12, seed=seed, prongs=1 + 2 * labels)
    columns = {"hint": rng.normal(1.5 * labels).astype(np.float32)}
    return jetjax.Sample(jets, labels, radius=0.8, classes=("qcd", "w"), per_jet=columns)


def average_by_quintile(passes, values, weights=None):
    quintile = np.digitize(values, np.quantile(values, [0.2, 0.4, 0.6, 0.8]))
    weights = np.ones(len(values)) if weights is None else weights
    return np.bincount(quintile, weights * passes) / np.bincount(quintile, weights)


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    return jetjax.train(TAGGER, make_sample(6000, 0), tmp_path_factory.mktemp("plain") / "plain")


@pytest.fixture(scope="module")
def flat_run(plain_run):
    options = {"mistag": [0.01, 0.05], "flat_in": ["jet_mass", "jet_pt"]}
    return jetjax.calibrate(
        plain_run, make_sample(60_000, 1, [0]), plain_run.folder.parent / "flat", **options
    )


@pytest.fixture(scope="module")
def held_out():
    return make_sample(60_000, 2, [0])


@pytest.mark.slow
def test_flat_working_point_is_flat_on_held_out_jets(plain_run, flat_run, held_out):
    table = jetjax.predict(flat_run, held_out)
    before = jetjax.predict(plain_run, held_out)["logit"]
    for name in ("jet_mass", "jet_pt"):
        assert_allclose(average_by_quintile(table["pass_0.05"], table[name]), 0.05, atol=0.01)
        assert_allclose(average_by_quintile(table["pass_0.01"], table[name]), 0.01, atol=0.004)
    assert average_by_quintile(before > np.quantile(before, 0.95), table["jet_mass"]).max() > 0.1
    assert table["pass_0.05"][table["pass_0.01"]].all()


def test_calibrated_gradient_matches_finite_difference(x64, flat_run):
    jets = make_sample(8, 3).jets
    jets = jetjax.Jets.from_p4(jets.p4.astype(float), per_jet=jets.per_jet)
    step = np.arange(jets.slots) == 1
    up, down = (flat_run.tagger.logit(jets.shifted(x * step)) for x in (1e-6, -1e-6))
    assert_allclose(
        jetjax.saliency(flat_run.tagger, jets).log_pt[:, 1], (up - down) / 2e-6, atol=1e-5
    )


def test_calibration_uses_weights_and_excludes_training_jets(plain_run, held_out, tmp_path):
    weights = np.exp(held_out.per_jet["hint"] / 2)
    inputs = [held_out.replace(weights=weights), make_sample(6000, 0)]
    run = jetjax.calibrate(plain_run, inputs, tmp_path / "run", mistag=0.1)
    passes = jetjax.predict(run, held_out)["pass_0.1"]
    assert_allclose(np.average(passes, weights=weights), 0.1, atol=0.002)
    assert passes.mean() < 0.08
    unseen = (plain_run.test_scores["label"] == 0).sum()
    assert run.provenance.jets["calibration"] == len(held_out) + unseen


def test_onnx_export_includes_working_points(flat_run, tmp_path):
    jets = make_sample(500, 4)
    session = onnxruntime.InferenceSession(jetjax.export(flat_run, tmp_path / "a.onnx"))
    names = ["score", "pass_0.05", "pass_0.01"]
    score, *passes = session.run(names, {"p4": jets.jets.p4, "hint": jets.per_jet["hint"]})
    expected = jetjax.predict(flat_run, jets)
    assert_allclose(score, expected["score"], atol=1e-4)
    assert_array_equal(passes, [expected[name] for name in names[1:]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mistag": 0.001}, "has 2,000 background jets .* of 0.001 takes 10,000"),
        ({"mistag": 0.01, "flat_in": ["jet_mass", "jet_pt"]}, "flat mistag rate of 0.01 takes"),
        ({"mistag": 5}, "between 0 and 1"),
        ({"flat_in": "mass"}, "no column 'mass'.*sd_mass"),
        ({"flat_in": "jet_mass,jet_pt,hint"}, "one or two columns"),
    ],
)
def test_invalid_calibration_is_rejected_without_output(
    plain_run, held_out, tmp_path, options, message
):
    with pytest.raises(InputError, match=message):
        jetjax.calibrate(plain_run, held_out[:2000], tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_unlabelled_signal_is_rejected_as_background(plain_run, tmp_path):
    with pytest.raises(InputError, match="give the background"):
        jetjax.calibrate(plain_run, make_sample(999, 5, [1]).replace(labels=None), tmp_path / "run")


@pytest.mark.slow
def test_commands_accept_sd_mass_by_name(capsys, toy_file, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    np.savez(tmp_path / "qcd", p4=make_toy_jets(600, seed=9, prongs=np.ones(600, int)).p4)
    for line in (
        f"train nbody {toy_file} --m 2 --epochs 2 --decorrelate sd_mass --out {first}",
        f"calibrate {first} {tmp_path}/qcd.npz --mistag 0.2 --flat-in sd_mass --out {second}",
    ):
        status, _, errors = call_cli(capsys, *line.split())
        assert status == 0, errors
    assert_allclose(jetjax.predict(second, tmp_path / "qcd.npz")["pass_0.2"].mean(), 0.2, atol=0.02)
    comparison = jetjax.comparison([first, second])
    assert (comparison.mass, comparison.mistag) == ("sd_mass", 0.2)


@pytest.mark.slow
def test_decorrelation_reduces_mistag_spread_over_mass(plain_run, held_out, tmp_path):
    run = jetjax.train(
        TAGGER, make_sample(6000, 0), tmp_path / "run", decorrelate="jet_mass", epochs=40
    )
    spreads = []
    for table in (jetjax.predict(x, held_out) for x in (plain_run, run)):
        passes = table["logit"] > np.quantile(table["logit"], 0.95)
        spreads.append(average_by_quintile(passes, table["jet_mass"]).std())
    assert spreads[1] < spreads[0] / 3
    assert run.metrics["auc"] > 0.8  # `hint` alone gives 0.856


def test_spline_fits_known_quantile_with_negative_weights():
    rng = np.random.default_rng(0)
    x, weights = rng.uniform(0, 6, (60_000, 1)), rng.choice([1.0, -1.0], 60_000, p=[0.9, 0.1])
    points = QuantileData(rng.normal(np.sin(x[:, 0])), x, weights)
    grid = np.linspace(0.2, 5.8, 30, dtype=np.float32)[:, None]
    fitted = sum(spline(grid) for spline in fit_quantile(points, 0.1587))
    assert_allclose(fitted, 1 + np.sin(grid[:, 0]), atol=0.1)


def test_plot_uses_provided_axes_and_labels_working_point(plain_run, flat_run):
    comparison = jetjax.comparison([plain_run, flat_run])
    assert_array_equal(comparison.cuts["flat"].passes, comparison.tables["flat"]["pass_0.05"])
    axes = plots.mistag_rate(comparison, "jet_mass", ax=Figure().subplots())
    assert all(x in axes.get_title("left") for x in ("sample", "= 0.8", "GeV", "mistag rate 5%"))
    background = comparison.jets["label"] == 0
    expected = average_by_quintile(
        comparison.cuts["plain"].passes[background], comparison.jets["jet_mass"][background]
    )
    assert_allclose(np.float64(axes.containers[0][0].get_ydata()), expected)


def test_bias_corrected_penalty_vanishes_for_independent_variables():
    x, y, weights = np.random.default_rng(0).exponential(size=(3, 400, 60)).astype(np.float32)
    biased, penalty = (
        jax.vmap(partial(distance_correlation, subtract_bias=flag))(x, y, weights).mean()
        for flag in (False, True)
    )
    assert abs(penalty) < 0.1 * biased


@pytest.mark.parametrize("column", ["jet_mass", "hint"])
def test_jets_outside_flat_calibration_are_marked_extrapolated(
    plain_run, held_out, tmp_path, column
):
    values = held_out.columns()[column]
    max_value = np.median(values)
    run = jetjax.calibrate(
        plain_run, held_out[values < max_value], tmp_path / "run", flat_in=column
    )
    table = jetjax.predict(run, make_sample(20_000, 6, [0]))
    is_above = table[column] > max_value
    assert table["extrapolated"][is_above].all()
    assert table["extrapolated"][~is_above].mean() < 0.02
    assert_allclose(table["pass_0.05"][~table["extrapolated"]].mean(), 0.05, atol=0.01)
