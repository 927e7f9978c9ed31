import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import jensenshannon
from scipy.special import softmax
from sklearn.metrics import confusion_matrix, roc_auc_score, roc_curve

import jetjax
from jetjax.evaluation.binned_metrics import compute_binned_rejection
from jetjax.evaluation.working_points import WorkingPointMetrics
from jetjax.losses import distance_correlation
from jetjax.metrics.binary import BinaryMetrics
from jetjax.metrics.bootstrap import GroundTruth
from jetjax.metrics.regression import RegressionMetrics
from jetjax.tasks import BinaryClassification, MulticlassClassification

LABELS = np.arange(4000) % 2


def evaluate_logits(logits, weights=None, labels=LABELS):
    weights = np.ones(len(labels)) if weights is None else weights
    return BinaryMetrics(logits, GroundTruth(labels, weights, np.arange(len(labels))))


def draw_logits(seed, separation=1.5):
    return np.random.default_rng(seed).normal(separation * (LABELS - 0.5))


def test_auc_matches_scikit_learn_with_ties_and_weights():
    logits = draw_logits(0).round(1)
    weights = np.random.default_rng(1).random(4000)
    assert_allclose(
        evaluate_logits(logits, weights).metrics()["auc"],
        roc_auc_score(LABELS, logits, sample_weight=weights),
    )


def test_negative_weight_cancels_positive_weight():
    logits, extra = draw_logits(0), draw_logits(1, -3)
    weights = np.repeat([1.0, 1.0, -1.0], 4000)
    cancelled = evaluate_logits(
        np.concatenate([logits, extra, extra]), weights, np.tile(LABELS, 3)
    ).metrics()
    for name in ("auc", "accuracy", "rejection_30", "rejection_50"):
        assert_allclose(cancelled[name], evaluate_logits(logits).metrics()[name], rtol=1e-9)


def test_bootstrap_error_matches_spread_between_samples():
    spread = np.std([roc_auc_score(LABELS, draw_logits(seed)) for seed in range(200)])
    assert_allclose(evaluate_logits(draw_logits(0)).metrics()["auc_error"], spread, rtol=0.2)


def test_paired_bootstrap_reduces_error_of_difference():
    first, second = (
        evaluate_logits(draw_logits(0)),
        evaluate_logits(draw_logits(0) + 0.1 * draw_logits(1, 0)),
    )
    assert first.compute_difference(second)["auc_error"] < first.metrics()["auc_error"] / 4


def test_rejection_is_lower_limit_if_no_background_passes():
    metrics = evaluate_logits(draw_logits(0, 30)).metrics()
    assert metrics["rejection_50_is_lower_limit"]
    assert_allclose(metrics["rejection_50"], 2000 / 2.996, rtol=1e-3)


def test_mass_cut_sculpts_mass_and_random_cut_does_not():
    mass = 150 + 30 * draw_logits(0)
    mass_cut, random_cut = (
        WorkingPointMetrics(evaluate_logits(x), mass, 0.2)
        for x in (draw_logits(0), draw_logits(1, 0))
    )
    spectra = (mass_cut.compute_mass_spectrum(after).value for after in (False, True))
    assert_allclose(mass_cut.point_estimates["distance"], jensenshannon(*spectra, base=2))
    assert_allclose(
        random_cut.point_estimates["distance"], random_cut.compute_baseline_distance(), rtol=0.5
    )
    assert (
        random_cut.point_estimates["distance"] < 0.15 < 0.7 < mass_cut.point_estimates["distance"]
    )
    assert_allclose([mass_cut.point_estimates[x] for x in ("mistag", "spread")], [0.2, 0.4])
    assert_allclose(mass_cut.compute_binned_rates(0, mass).value, [0, 0, 0, 0, 1])
    assert_allclose(
        random_cut.compute_binned_rates(0, mass).error, (0.2 * 0.8 / 400) ** 0.5, rtol=0.15
    )


def test_roc_band_of_random_classifier_is_binomial():
    low, high = evaluate_logits(draw_logits(1, 0)).compute_roc_band(np.array([0.5]))
    assert_allclose((high - low) / 2, (2 * 0.25 / 2000) ** 0.5, rtol=0.25)


def test_binned_rejection_tracks_pt_dependence():
    pt = np.linspace(500, 1000, 4000)
    binned = compute_binned_rejection(
        evaluate_logits(np.where(pt < 750, draw_logits(0, 0), draw_logits(0, 1.28))), pt
    )
    assert_allclose(binned.rejection, [2, 2, 10, 10], rtol=0.35)


def test_errors_and_limits_use_effective_sample_size():
    logits = draw_logits(0)
    weights = np.ones(4000)
    weights[[logits.argmax(), logits.argmin()]] = 1e6
    metrics = evaluate_logits(logits, weights).metrics()
    assert metrics["auc"] > 0.999
    assert min(metrics["auc_error"], metrics["accuracy_error"]) > 0.2
    assert (metrics["rejection_50"], metrics["rejection_50_is_lower_limit"]) == (1, True)


def test_duplicate_jets_count_once_in_bootstrap():
    table = {"label": LABELS, "weight": np.ones(4000), "logit": draw_logits(0)}
    table |= {"event_id": np.arange(4000), "fingerprint": np.arange(1, 4001)}
    copied = {name: np.tile(x, 5) for name, x in table.items()} | {"event_id": np.arange(20_000)}
    errors = [
        BinaryClassification().evaluate_table(x).metrics()["auc_error"] for x in (table, copied)
    ]
    assert_allclose(*errors)


def test_multiclass_metrics_match_jetclass_definitions():
    rng = np.random.default_rng(0)
    task = MulticlassClassification(("top", "QCD", "w", "h"), "QCD")
    labels = rng.choice(4, 3000, p=(0.1, 0.5, 0.2, 0.2))
    logits = rng.normal(np.eye(4)[labels] * (1, 1.5, 2, 1))
    logits[:1000] = logits[:10].repeat(100, axis=0)  # ties
    table = task.columns(logits) | {"label": labels, "weight": np.ones(3000)}
    metrics = task.evaluate_table(
        table | {"event_id": np.arange(3000), "fingerprint": 0 * labels}
    ).metrics()
    scores = softmax(logits, axis=1)
    assert_allclose(task.read_predictions(table), scores)
    assert_allclose(metrics["auc"], roc_auc_score(labels, scores, multi_class="ovo"))
    assert_allclose(metrics["accuracy"], (logits.argmax(axis=1) == labels).mean())
    assert_allclose(
        metrics["accuracy_error"],
        (metrics["accuracy"] * (1 - metrics["accuracy"]) / 3000) ** 0.5,
        rtol=0.15,
    )
    assert_allclose(
        metrics["confusion"], confusion_matrix(labels, logits.argmax(1), normalize="true")
    )
    rows = (labels == 1) | (labels == 2)
    ratio = (scores[rows, 2] / scores[rows, 1:3].sum(axis=1)).round(9)
    background, signal, _ = roc_curve(labels[rows] == 2, ratio)
    for percent in (50, 99):
        expected = 1 / np.interp(percent / 100, signal, background)
        assert_allclose(metrics["by_class"]["w"][f"rejection_{percent}"], expected)


def test_response_and_resolution_are_insensitive_to_outliers():
    rng = np.random.default_rng(0)
    targets = rng.uniform(50, 200, 8000)
    predictions = targets * rng.normal(1.1, 0.11, 8000)
    predictions[:20] = 1e6
    metrics = RegressionMetrics(
        predictions, GroundTruth(targets, np.ones(8000), np.arange(8000))
    ).metrics()
    assert_allclose([metrics["response"], metrics["resolution"]], [1.1, 0.1], rtol=0.03)
    assert_allclose(metrics["response_error"], 1.2533 * 0.11 / 8000**0.5, rtol=0.3)


def test_public_auc_and_rejection_match_scikit_learn():
    scores, weights = draw_logits(0).round(1), np.random.default_rng(1).random(4000)
    assert_allclose(jetjax.metrics.roc_auc(scores, LABELS == 1), roc_auc_score(LABELS, scores))
    assert_allclose(
        jetjax.metrics.roc_auc(scores, LABELS, weights),
        roc_auc_score(LABELS, scores, sample_weight=weights),
    )
    mistag_rate, efficiency, _ = roc_curve(LABELS, scores, sample_weight=weights)
    assert_allclose(
        jetjax.metrics.background_rejection(scores, LABELS, 0.3, weights),
        1 / np.interp(0.3, efficiency, mistag_rate),
    )
    assert jetjax.metrics.background_rejection(LABELS, LABELS) == np.inf


def test_public_response_and_resolution_match_numpy_quantiles():
    rng = np.random.default_rng(0)
    targets, counts = rng.uniform(50, 200, 4000), rng.integers(0, 4, 4000)
    predictions = targets * rng.lognormal(0.2, 0.1, 4000)
    low, median, high = np.quantile((predictions / targets).repeat(counts), [0.1587, 0.5, 0.8413])
    assert_allclose(jetjax.metrics.response(predictions, targets, counts), median, rtol=1e-3)
    assert_allclose(
        jetjax.metrics.resolution(predictions, targets, counts),
        (high - low) / 2 / median,
        rtol=3e-3,
    )


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("roc_auc", ([0.1, np.nan], [0, 1]), "jet 1: `scores` is not finite"),
        ("roc_auc", ([0.1, 0.2], [0, 2]), "`labels` must be 0 or 1, got 2"),
        ("roc_auc", ([0.1, 0.2], [1, 1]), "0 jets with label 0"),
        ("roc_auc", ([0.1, 0.2], [0, 1, 1]), r"`labels` must have shape \(2,\)"),
        ("roc_auc", (np.eye(2), [0, 1]), "one value per jet"),
        ("background_rejection", ([0.1, 0.2], [0, 1], 50), "`efficiency` must be above 0"),
        ("resolution", ([1.0, 2.0], [1.0, -2.0]), "`targets` must not be negative"),
    ],
)
def test_public_metrics_reject_invalid_input(name, arguments, message):
    with pytest.raises(jetjax.InputError, match=message):
        getattr(jetjax.metrics, name)(*arguments)


def test_distance_correlation_matches_double_centered_distances():
    rng = np.random.default_rng(0)
    x, counts = rng.normal(size=60), rng.integers(0, 4, 60)
    y = x**2 + rng.normal(size=60)
    a, b = (abs(np.subtract.outer(*[v.repeat(counts)] * 2)) for v in (x, y))
    a, b = (d - d.mean(0)[None] - d.mean(1)[:, None] + d.mean() for d in (a, b))
    expected = (a * b).mean() / np.sqrt((a * a).mean() * (b * b).mean())
    assert_allclose(jax.jit(distance_correlation)(x, y, counts), expected, rtol=1e-4)
    with pytest.raises(jetjax.InputError, match=r"got \(60, 1\), \(60,\)"):
        distance_correlation(x[:, None], y)
