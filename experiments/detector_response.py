"""Fit a detector's response to neutral particles by gradient descent, and check it with a scan.

The gradient passes from a distribution of trimmed W masses, through trimming and jet finding, to
every particle of the events. The pseudo-data are independent events with `TRUE_RESPONSE`.
"""

import awkward as ak
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pythia8mc
from particle import Particle

import jetjax
from jetjax import features
from jetjax.simulation.recipe import load_recipe
from study import Study

TRUE_RESPONSE = 0.85
STEP_COUNT = 30
NEUTRINO_IDS = (12, 14, 16)


def generate_events(event_count, seed):
    """Return the visible particles within |eta| < 3. `charge` is 1 if charged, and otherwise 0."""
    pythia = pythia8mc.Pythia("", False)
    for line in (*load_recipe("w").pythia, "Print:quiet = on", "Random:setSeed = on"):
        pythia.readString(line)
    pythia.readString(f"Random:seed = {seed}")
    pythia.init()
    particles = pythia.nextBatch(event_count).prt
    is_central = abs(particles.p.pz) < np.sinh(3) * np.hypot(particles.p.px, particles.p.py)
    particles = particles[(particles.status > 0) & is_central]
    pdg_ids = ak.flatten(particles.id).to_numpy()
    charged_ids = [x for x in np.unique(pdg_ids).tolist() if Particle.from_pdgid(x).charge]
    charge = ak.unflatten(np.isin(pdg_ids, charged_ids).astype(float), ak.num(particles))
    is_visible = ak.unflatten(~np.isin(abs(pdg_ids), NEUTRINO_IDS), ak.num(particles))
    p4 = particles.p
    fields = {"px": p4.px, "py": p4.py, "pz": p4.pz, "E": p4.e, "charge": charge}
    return jetjax.Jets.from_awkward(ak.zip(fields)[is_visible])


@jax.jit
def compute_masses(response, particles):
    """Return the sorted trimmed masses of the two leading jets of each event."""
    measured = particles.shifted(jnp.log(response) * (particles.charge == 0))
    jets = features.inclusive_jets(measured, radius=0.8, max_jets=2, drop_softer=True)
    return jnp.sort(features.trim(jets).mass.ravel())


@jax.jit
@jax.value_and_grad
def compute_loss_and_gradient(response, particles, observed_masses):
    """The loss is the mean squared difference of the 20% to 80% quantiles, in GeV^2."""
    tail_count = len(observed_masses) // 5
    residuals = compute_masses(response, particles) - observed_masses
    return (residuals[tail_count:-tail_count] ** 2).mean()


def fit_response(particles, observed_masses):
    """Return the fitted response, and the response and loss before each step."""
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, STEP_COUNT), b1=0.5)
    response = jnp.float32(1)
    state = optimizer.init(response)
    trajectory = []
    for _ in range(STEP_COUNT):
        loss, gradient = compute_loss_and_gradient(response, particles, observed_masses)
        trajectory.append((float(response), float(loss)))
        update, state = optimizer.update(gradient, state)
        response += update
    return float(response), trajectory


if __name__ == "__main__":
    study, _ = Study.from_command_line(__doc__)
    event_count = 20 if study.is_smoke else 1000
    particles = generate_events(event_count, seed=1)
    observed_masses = compute_masses(TRUE_RESPONSE, generate_events(event_count, seed=2))
    response, trajectory = fit_response(particles, observed_masses)
    grid = np.linspace(0.7, 1, 61, dtype=np.float32)
    losses = [float(compute_loss_and_gradient(x, particles, observed_masses)[0]) for x in grid]
    row = {
        "task": "W pairs",
        "tagger": "neutral response",
        "events": event_count,
        "true": TRUE_RESPONSE,
        "descent": round(response, 4),
        "scan": round(float(grid[np.argmin(losses)]), 4),
    }
    study.write_rows("detector_response", [row])

    figure, axes = plt.subplots(figsize=(6.5, 4))
    axes.plot(grid, losses, label="Scan")
    axes.plot(*np.transpose(trajectory), "o", fillstyle="none", label="Gradient descent, from 1")
    axes.axvline(TRUE_RESPONSE, color="0.5", linestyle=":", label="True response")
    axes.set(xlabel="Response to neutral particles", ylabel="Distance of the masses [GeV$^2$]")
    axes.set(yscale="log", title=f"{event_count:,} W pairs; anti-$k_T$, $R$ = 0.8, trimmed")
    axes.legend()
    study.save_figure(figure, "detector_response")
