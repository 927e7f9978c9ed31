"""Measure the worst-case AUC under bounded shifts of every constituent's pT and angles.

Each jet is shifted toward the wrong class. Every method's shifts are scored by the exact tagger.
"""

from functools import partial

import jax
import matplotlib.pyplot as plt
import numpy as np

import jetjax
from same_jets import GROUPS, TASK, train_default_taggers
from study import Study, subsample_jets

MAX_SHIFTS = np.array([0.02, 0.005, 0.005])[:, None, None]  # ln pT, rapidity, phi
GRADIENT_STEP_COUNT = 4
SEARCH_STEP_COUNT = 30


def minimize_margins(compute_margins, shifts, propose_shifts, step_count):
    """Accept, per jet, each proposal that lowers its margin, and return the final margins."""
    min_margins = compute_margins(shifts)
    for _ in range(step_count):
        proposal = propose_shifts(shifts)
        margins = compute_margins(proposal)
        shifts = np.where((margins < min_margins)[:, None], proposal, shifts)
        min_margins = np.minimum(min_margins, margins)
    return min_margins


def compute_shifted_margins(tagger, jets, sign):
    """Return each method's margins: the logit times `sign`, which is -1 for background."""
    rng = np.random.default_rng(0)
    zeros = np.zeros((3, *jets.mask.shape))
    saliency = jax.jit(partial(jetjax.saliency, tagger))

    def compute_margins(shifts):
        return sign * jetjax.compute(tagger.logit, jets.shifted(*shifts))

    def take_gradient_step(shifts):
        gradients = sign[:, None] * np.array(jetjax.compute(saliency, jets.shifted(*shifts)))
        return np.clip(shifts - np.sign(gradients) * MAX_SHIFTS / 2, -MAX_SHIFTS, MAX_SHIFTS)

    def flip_random_signs(shifts):
        return np.where(rng.random(shifts.shape) < 0.1, -shifts, shifts)

    corner = rng.choice([-1, 1], zeros.shape) * MAX_SHIFTS
    minimize = partial(minimize_margins, compute_margins)
    return {
        "none": compute_margins(zeros),
        "random": compute_margins(corner),
        "search": minimize(corner, flip_random_signs, SEARCH_STEP_COUNT),
        "gradient": minimize(zeros, take_gradient_step, GRADIENT_STEP_COUNT),
    }


def compute_auc(logits, labels):
    return float((logits[labels == 1, None] > logits[labels == 0]).mean())


if __name__ == "__main__":
    study, groups = Study.from_command_line(__doc__, GROUPS)
    runs = train_default_taggers(study, groups)
    test = subsample_jets(study.load_splits(TASK)["test"], 500).in_memory()
    sign = 2 * test.labels - 1
    rows = []
    for name, run in runs.items():
        row = {"task": TASK, "tagger": name, "jets": len(test)}
        for method, margins in compute_shifted_margins(run.tagger, test.jets, sign).items():
            row[method] = round(compute_auc(sign * margins, test.labels), 4)
        rows.append(row)
    study.write_rows("robustness", rows)

    rows = study.read_rows("robustness")
    figure, axes = plt.subplots(figsize=(8, 4.6))
    labels = {"none": "No shift", "random": "Random", "search": "Search", "gradient": "Gradient"}
    for (method, label), marker in zip(labels.items(), "|os>", strict=True):
        axes.plot(
            [row[method] for row in rows],
            [row["tagger"] for row in rows],
            marker,
            label=label,
            fillstyle="none",
            markersize=9,
        )
    axes.set(xlabel="AUC under shifts of at most 2% in $p_T$ and 0.005 in each angle")
    axes.grid(alpha=0.3)
    axes.legend()
    study.save_figure(figure, "robustness")
