"""Train the three angular exponents of the N-subjettiness basis together with the net."""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import matplotlib.pyplot as plt
from flax import nnx

import jetjax
from jetjax import features
from study import Study

TASK = "top 500-550 GeV"
M = 4
PUBLISHED_BETAS = (0.5, 1.0, 2.0)


class LearnedBasis(nnx.Module):
    def __init__(self):
        self.log_betas = nnx.Param(jnp.log(jnp.array(PUBLISHED_BETAS)))

    def __call__(self, jets):
        taus = features.nbody_basis(jets, M, betas=jnp.exp(self.log_betas[...]))
        return jnp.concatenate([taus, jets.mass[:, None]], axis=1)


if __name__ == "__main__":
    study, _ = Study.from_command_line(__doc__)
    learned_tagger = replace(jetjax.named_tagger("nbody", m=M), features=LearnedBasis())
    epochs = 1 if study.is_smoke else 15
    figure, (beta_axes, auc_axes) = plt.subplots(1, 2, figsize=(9, 3.4))
    for seed in range(1 if study.is_smoke else 3):
        train_tagger = partial(study.train_tagger, TASK, epochs=epochs, seed=seed)
        fixed_run = train_tagger("nbody", f"fixed betas, seed {seed}", m=M)
        learned_run = train_tagger(learned_tagger, f"learned betas, seed {seed}")
        betas = [round(x, 3) for x in jnp.exp(learned_run.tagger.features.log_betas[...]).tolist()]
        rows = [
            study.summarize_run(TASK, fixed_run, betas=PUBLISHED_BETAS),
            study.summarize_run(TASK, learned_run, betas=betas),
        ]
        study.write_rows("learned_exponents", rows)
        beta_axes.plot(PUBLISHED_BETAS, betas, "o", fillstyle="none", label=f"Seed {seed}")
        aucs = [row["auc"] for row in rows]
        errors = [row["auc_error"] for row in rows]
        offset = 0.04 * (seed - 1)
        auc_axes.errorbar([offset, 1 + offset], aucs, errors, fmt="o-")
    beta_axes.axline((0, 0), slope=1, color="0.7", zorder=0)
    beta_axes.set(xlabel=r"The paper's $\beta$, where training starts", ylabel=r"Learned $\beta$")
    beta_axes.legend()
    auc_axes.set(ylabel="AUC", xticks=[0, 1], xticklabels=["Fixed", "Learned"], xlim=(-0.4, 1.4))
    study.save_figure(figure, "learned_exponents")
