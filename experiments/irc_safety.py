"""Measure how each tagger's score changes under a collinear splitting and a soft emission."""

import matplotlib.pyplot as plt
import numpy as np

import jetjax
from jetjax import kinematics
from same_jets import GROUPS, TASK, train_default_taggers
from study import Study, subsample_jets

SPLITTING_ANGLES = np.geomspace(1e-1, 1e-5, 5)
SOFT_PT_FRACTIONS = np.geomspace(1e-1, 1e-9, 5)


def prepend_neutral_copy(jets):
    """Insert a neutral copy of the hardest constituent at index 0, so the jet charge is unchanged.

    Returns:
        The extended jets, and masks of the hardest constituent and of its copy.
    """
    hardest = kinematics.pt(jets.p4).argmax(axis=1)
    rows = np.arange(len(jets))
    extended = jets.map_constituents(lambda x: np.concatenate([x[rows, hardest, None], x], axis=1))
    extended.charge[:, 0] = 0
    indices = np.broadcast_to(np.arange(extended.slots), extended.mask.shape)
    return extended, indices == hardest[:, None] + 1, indices == 0


def split_hardest(jets, angle):
    """Split the hardest constituent into two halves that are `angle` apart in azimuth."""
    extended, is_hardest, is_copy = prepend_neutral_copy(jets)
    log_pt = np.log(0.5) * (is_hardest | is_copy)
    return extended.shifted(log_pt, 0, angle / 2 * (is_copy.astype(float) - is_hardest))


def add_soft_particle(jets, pt_fraction):
    """Add a neutral particle with `pt_fraction` of the jet pT, at dR = 0.4 from the hardest."""
    extended, _, is_copy = prepend_neutral_copy(jets)
    log_pt = np.log(pt_fraction * jets.pt / kinematics.pt(extended.p4[:, 0]))[:, None]
    direction = np.random.default_rng(0).uniform(0, 2 * np.pi, (len(jets), 1))
    shifts = log_pt, 0.4 * np.cos(direction), 0.4 * np.sin(direction)
    return extended.shifted(*(is_copy * shift for shift in shifts))


# By key in the result file: a perturbation, and the values of its parameter.
PERTURBATIONS = {
    "split": (split_hardest, SPLITTING_ANGLES),
    "with_soft": (add_soft_particle, SOFT_PT_FRACTIONS),
}

if __name__ == "__main__":
    study, groups = Study.from_command_line(__doc__, GROUPS)
    runs = train_default_taggers(study, groups)
    jets = subsample_jets(study.load_splits(TASK)["test"], 500).in_memory().jets
    for name, run in runs.items():
        baseline = jetjax.compute(run.tagger, jets)
        row = {"task": TASK, "tagger": name}
        for key, (perturb, values) in PERTURBATIONS.items():
            scores = (jetjax.compute(run.tagger, perturb(jets, value)) for value in values)
            row[key] = [float(f"{abs(x - baseline).mean():.2g}") for x in scores]
        study.write_rows("irc_safety", [row])

    figure, (collinear_axes, soft_axes) = plt.subplots(1, 2, figsize=(10, 4), sharey=True)
    for index, row in enumerate(study.read_rows("irc_safety")):
        style = {"marker": ".", "linestyle": "--" if index >= 10 else "-", "label": row["tagger"]}
        collinear_axes.loglog(SPLITTING_ANGLES, np.maximum(row["split"], 1e-8), **style)
        soft_axes.loglog(SOFT_PT_FRACTIONS, np.maximum(row["with_soft"], 1e-8), **style)
    collinear_axes.set(
        xlabel="Angle between the halves of the hardest particle", ylabel="Mean |change of score|"
    )
    soft_axes.set(xlabel="The added particle's fraction of the jet's $p_T$")
    figure.legend(*soft_axes.get_legend_handles_labels(), loc="outside right")
    study.save_figure(figure, "irc_safety")
