"""Train an autoencoder on unlabelled QCD jets, and find top jets by their reconstruction error.

The learning rate and the epoch are selected on QCD validation jets. Top jets enter only the test.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import jetjax
from jetjax import features, kinematics, metrics, nets
from study import Study

TASK = "top vs quark"
PIXELS = 20
LATENT_SIZE = 6
LEARNING_RATES = (3e-4, 1e-3, 3e-3)
TOP_MASS = 173  # GeV
MASS_WINDOW = (145, 205)  # GeV
MISTAG_RATE = 0.1


def compute_amplitudes(jets):
    """Return the square root of each pixel's pT fraction, which gives soft prongs more weight."""
    images = features.image(jets, PIXELS, radius=0.8, align=True, smoothing=1.0)
    return kinematics.safe_sqrt(images.reshape(len(images), -1))


class Autoencoder(nnx.Module):
    """Maps jets to the squared Hellinger distance between their image and its reconstruction."""

    def __init__(self, rngs):
        self.encoder = nets.DenseNet(PIXELS**2, [128, 64], outputs=LATENT_SIZE, rngs=rngs)
        self.decoder = nets.DenseNet(LATENT_SIZE, [64, 128], outputs=PIXELS**2, rngs=rngs)

    def __call__(self, jets):
        amplitudes = compute_amplitudes(jets)
        log_fractions = jax.nn.log_softmax(self.decoder(self.encoder(amplitudes)))
        return ((jnp.exp(log_fractions / 2) - amplitudes) ** 2).sum(axis=1) / 2


compute_errors = nnx.jit(Autoencoder.__call__)


@nnx.jit
def train_step(model, optimizer, batch):
    gradients = nnx.grad(lambda model: (batch.weights * model(batch.jets)).mean())(model)
    optimizer.update(model, gradients)


def score_jets(model, sample):
    errors = np.empty(len(sample))
    for batch in jetjax.iterate_batches(sample):
        batch_errors = np.asarray(compute_errors(model, batch.jets))
        errors[batch.rows[batch.is_real]] = batch_errors[batch.is_real]
    return errors


def iterate_checkpoints(splits, epoch_count):
    """Yield the validation loss, the settings and the model after each epoch of each run."""
    adam = optax.inject_hyperparams(optax.adam)
    for learning_rate in LEARNING_RATES:
        model = Autoencoder(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, adam(learning_rate), wrt=nnx.Param)
        for epoch in range(epoch_count):
            for batch in jetjax.iterate_batches(splits.train, 128, epoch=epoch):
                train_step(model, optimizer, batch)
            loss = float(score_jets(model, splits.validation).mean())
            yield loss, {"learning_rate": learning_rate, "epoch": epoch + 1}, nnx.clone(model)


def summarize_scores(scores, test, mass):
    """Return the metrics on the test jets, with errors from a bootstrap over events."""
    labels = test.labels
    in_window = (MASS_WINDOW[0] < mass) & (mass < MASS_WINDOW[1])
    event_index = np.unique(test.event_ids, return_inverse=True)[1]
    counts = np.random.default_rng(0).exponential(size=(200, event_index.max() + 1))

    def compute_metrics(weights):
        values = {
            "auc": metrics.roc_auc(scores, labels, weights),
            "rejection_50": metrics.background_rejection(scores, labels, 0.5, weights),
        }
        if len(set(labels[in_window])) == 2:  # the smoke scale may have no QCD jet there
            values["window_auc"] = metrics.roc_auc(scores, labels, weights * in_window)
        return values

    replicas = [compute_metrics(test.weights * x[event_index]) for x in counts]
    row = {}
    for name, value in compute_metrics(test.weights).items():
        error = np.std([replica[name] for replica in replicas])
        row |= {name: round(value, 5), f"{name}_error": round(float(error), 5)}
    correlation = jetjax.losses.distance_correlation(scores[labels == 0], mass[labels == 0])
    return row | {"mass_correlation": round(float(correlation), 3)}


def plot_results(scores, labels, mass, threshold):
    figure, (roc_axes, mass_axes) = plt.subplots(1, 2, figsize=(9, 3.4))
    efficiencies = np.linspace(0.1, 1, 46)
    for name, values in scores.items():
        rejections = [metrics.background_rejection(values, labels, x) for x in efficiencies]
        roc_axes.plot(efficiencies, rejections, label=name.capitalize())
    roc_axes.set(xlabel="Top efficiency", ylabel="QCD rejection", yscale="log", xlim=(0.1, 1))
    roc_axes.grid(alpha=0.3)
    roc_axes.legend()
    is_anomalous = scores["autoencoder"] > threshold
    selections = {
        "QCD": labels == 0,
        f"QCD, {MISTAG_RATE:.0%} most anomalous": (labels == 0) & is_anomalous,
        "Top": labels == 1,
    }
    for (name, rows), color in zip(selections.items(), ("0.5", "C0", "C3"), strict=True):
        mass_axes.hist(mass[rows], np.arange(0, 301, 10), histtype="step", color=color, label=name)
    mass_axes.set(xlabel="Jet mass [GeV]", ylabel="Test jets per 10 GeV", yscale="log")
    mass_axes.set_ylim(top=10 * mass_axes.get_ylim()[1])
    mass_axes.legend(loc="upper right")
    return figure


if __name__ == "__main__":
    study, _ = Study.from_command_line(__doc__)
    qcd, top = (
        study.generate_jets(TASK, recipe, f"{recipe}_anomalies", 1 if study.is_smoke else divisor)
        for recipe, divisor in (("light_quark", 8), ("top", 40))
    )
    splits = jetjax.split_sample(qcd.in_memory(fields=()), val_fraction=0.1, test_fraction=0.3)
    checkpoints = iterate_checkpoints(splits, 1 if study.is_smoke else 30)
    validation_loss, settings, model = min(checkpoints, key=lambda checkpoint: checkpoint[0])
    threshold = np.quantile(score_jets(model, splits.validation), 1 - MISTAG_RATE)

    test = jetjax.Sample.concatenate(
        [x.replace(labels=np.full(len(x), x is top)) for x in (splits.test, top)]
    )
    mass = test.columns()["jet_mass"]
    mean_amplitudes = jetjax.compute(compute_amplitudes, splits.train).mean(axis=0)
    scores = {
        "autoencoder": score_jets(model, test),
        "distance from the mean image": np.linalg.norm(
            jetjax.compute(compute_amplitudes, test) - mean_amplitudes, axis=1
        ),
        "jet mass": mass,
        "proximity to the top mass": -abs(mass - TOP_MASS),
    }
    rows = [
        {"task": TASK, "tagger": name, **summarize_scores(values, test, mass), "scale": study.scale}
        for name, values in scores.items()
    ]
    rows[0] |= settings | {"validation_loss": round(validation_loss, 5), "top_jets": len(top)}
    rows[0] |= {f"qcd_{name}_jets": len(split) for name, split in splits._asdict().items()}
    study.write_rows("autoencoder", rows)
    study.save_figure(plot_results(scores, test.labels, mass, threshold), "autoencoder")
