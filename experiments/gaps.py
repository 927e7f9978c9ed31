"""Ablations for the results that differ from the papers. Each reverts one difference in setup."""

from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jetjax
from jetjax import features, nets
from study import SETTINGS, TASKS, Study

W_TASK = "W vs quark"
CHARGE_TASK = "W+ vs W-"
HIGGS_TASK = "Higgs vs quark"
QUARK_TASK = "quark vs gluon"
TOP_TASK = "top 350-400 GeV"
RECIPES_DIRECTORY = Path(__file__).parent / "recipes"
# An ablation that needs new jets, and its baseline, use 1 / SUBSET_DIVISOR of the jet count.
SUBSET_DIVISOR = 4


def run_ablation(study, task, tagger, name, **overrides):
    run = study.train_tagger(task, tagger, name, **overrides)
    study.write_rows("gaps", [study.summarize_run(task, run)])


def run_subset_ablation(study, task, tagger, name, signal=None, background=None, **overrides):
    """Train on a subset of the jets. `signal` and `background` replace the task's samples."""
    samples = (
        study.generate_jets(task, recipe) if sample is None else sample
        for sample, recipe in zip((signal, background), TASKS[task][1:], strict=True)
    )
    splits = study.split_classes(task, *samples, SUBSET_DIVISOR)
    run_ablation(study, task, tagger, name, **splits, **overrides)


def write_undecayed_w_pairs(path, event_count):
    """Write an LHE file of u ubar -> W+ W- at 2 TeV, as MadGraph would without the decays."""
    rng = np.random.default_rng(0)
    w_energy = 1000.0  # in the partonic center-of-mass frame
    w_mass = 80.385
    cos_theta = 2 * rng.beta(2, 2, event_count) - 1  # distributed as sin^2(theta)
    phi = rng.uniform(0, 2 * np.pi, event_count)
    rapidities = rng.normal(0, 0.4, event_count).clip(-1.5, 1.5)
    momentum = np.sqrt(w_energy**2 - w_mass**2)
    pt = momentum * np.sqrt(1 - cos_theta**2)
    events = zip(pt * np.cos(phi), pt * np.sin(phi), momentum * cos_theta, rapidities, strict=True)
    lines = ['<LesHouchesEvents version="1.0">', "<init>", "2212 2212 6500 6500 0 0 0 0 3 1"]
    lines += ["1 0 1 1", "</init>"]
    for px, py, pz, rapidity in events:
        cosh, sinh = np.cosh(rapidity), np.sinh(rapidity)
        lines += ["<event>", f"4 1 1 {2 * w_energy} 0.0078 0.08"]
        for sign, colors in ((1, "501 0"), (-1, "0 501")):
            energy = w_energy * (cosh + sign * sinh)
            lines.append(f"{2 * sign} -1 0 0 {colors} 0 0 {sign * energy} {energy} 0 0 9")
        for sign in (1, -1):
            boosted_pz = sign * pz * cosh + w_energy * sinh
            energy = w_energy * cosh + sign * pz * sinh
            p4 = f"{sign * px} {sign * py} {boosted_pz} {energy}"
            lines.append(f"{24 * sign} 1 1 2 0 0 {p4} {w_mass} 0 9")
        lines.append("</event>")
    path.write_text("\n".join([*lines, "</LesHouchesEvents>", ""]))
    return path


def vary_w_polarization(study):
    """Pythia's Z' decays to longitudinal W bosons. A W that the shower decays is unpolarized."""
    event_count = int(1.25 * len(study.generate_jets(W_TASK, "w")) / SUBSET_DIVISOR)
    lhe = write_undecayed_w_pairs(study.work_directory / "w_pairs.lhe", event_count)
    both, plus, minus = (
        study.generate_jets(W_TASK, recipe, f"{recipe}_unpolarised", SUBSET_DIVISOR, lhe=lhe)
        for recipe in ("w", "w_plus", "w_minus")
    )
    cases = (W_TASK, "tjet", [both]), (CHARGE_TASK, "2pcnn-full", [plus, minus])
    for task, tagger, samples in cases:
        run_subset_ablation(study, task, tagger, f"{tagger}, a quarter")
        run_subset_ablation(study, task, tagger, f"{tagger}, a quarter, unpolarised W", *samples)


def train_on_jet_charge(study):
    """Measure what two jet charges achieve without a pair network."""
    tagger = jetjax.Tagger(
        compute_jet_charges, lambda rngs: nets.DenseNet(2, [16], rngs=rngs), epochs=3
    )
    run_ablation(study, CHARGE_TASK, tagger, "jet charge alone")


@jax.jit
def compute_jet_charges(jets):
    return jnp.stack([features.jet_charge(jets, kappa) for kappa in (0.3, 0.5)], axis=-1)


def vary_track_branch(study):
    """Use the authors' weight initialization for every filter, and unscaled vertices in mm."""
    default = jetjax.named_tagger("2pcnn-full")

    def compute_inputs(jets):
        inputs = default.features(jets)
        values = inputs["tracks"].values
        values_in_mm = values.at[..., 4:].set(0.1 * jnp.sinh(5 * values[..., 4:]))
        return inputs | {"tracks": inputs["tracks"]._replace(values=values_in_mm)}

    def build_net(rngs):
        net = default.net(rngs)
        for weight in jax.tree.leaves(net.branches, lambda x: isinstance(x, nnx.Param)):
            weight[...] = 0.05 * jax.random.normal(rngs.params(), weight.shape)
        return net

    settings = SETTINGS.get(study.scale, {}).get("2pcnn-full", {})
    tagger = replace(default, features=jax.jit(compute_inputs), net=build_net)
    name = "2pcnn-full, the authors' start, vertices in mm"
    run_ablation(study, CHARGE_TASK, tagger, name, **settings)


def vary_w_detector(study):
    """Simulate the same events with Delphes itself, which must be installed."""
    samples = (
        study.generate_jets(W_TASK, recipe, f"{recipe}_delphes", SUBSET_DIVISOR, detector="delphes")
        for recipe in TASKS[W_TASK][1:]
    )
    run_subset_ablation(study, W_TASK, "tjet", "tjet, a quarter, Delphes", *samples)


def vary_quark_gluon_pt(study):
    """The paper gives no pT range. The default recipes are at about 500 GeV."""
    for tagger in ("tjet", "2pcnn"):
        run_subset_ablation(study, QUARK_TASK, tagger, f"{tagger}, a quarter")
        for pt, pt_range in ((100, "90-120"), (50, "45-60")):
            recipes = (RECIPES_DIRECTORY / f"{x}_{pt}.toml" for x in TASKS[QUARK_TASK][1:])
            samples = (study.generate_jets(QUARK_TASK, x, divisor=SUBSET_DIVISOR) for x in recipes)
            name = f"{tagger}, a quarter, {pt_range} GeV"
            run_subset_ablation(study, QUARK_TASK, tagger, name, *samples)


def vary_higgs_early_stopping(study):
    """Use the paper's early stopping instead of the epoch limit in `SETTINGS`."""
    epoch_limit = {} if study.is_smoke else {"epochs": 40}
    run_ablation(study, HIGGS_TASK, "2pcnn", "2pcnn, patience 10", patience=10, **epoch_limit)


def vary_higgs_inputs(study):
    """The authors use FastJet's constituent order, and do not state that they match pT spectra."""
    run_ablation(study, HIGGS_TASK, "2pcnn", "2pcnn, FastJet's order", order="fastjet")
    run_ablation(study, HIGGS_TASK, "tjet", "tjet, pT not matched", match_pt=False)


def vary_higgs_pt_cut(study):
    """The paper states no pT cut. The recipe's is 500 GeV, and the spectrum peaks below 1000."""
    splits = {
        name: sample[sample.columns()["jet_pt"] > 800]
        for name, sample in study.load_splits(HIGGS_TASK).items()
    }
    for tagger in ("tjet", "2pcnn"):
        run_ablation(study, HIGGS_TASK, tagger, f"{tagger}, pT above 800 GeV", **splits)


def vary_top_standardization(study):
    """The paper does not state that it standardizes its inputs, which jetjax does by default."""
    for m in (3, 5):
        tagger = replace(jetjax.named_tagger("nbody", m=m), standardize=False)
        run_ablation(study, TOP_TASK, tagger, f"{m}-body+mass, unscaled", epochs=100, patience=10)


def vary_top_matching(study):
    """The paper selects its jet without truth matching."""
    unmatched = study.generate_jets(
        TOP_TASK, "top_350", "top_350_unmatched", SUBSET_DIVISOR, match=[], veto=[11]
    )
    name = "3-body+mass, a quarter"
    run_subset_ablation(study, TOP_TASK, "nbody", name, m=3)
    run_subset_ablation(study, TOP_TASK, "nbody", f"{name}, unmatched", unmatched, m=3)


PARTS = {
    "w_polarisation": vary_w_polarization,
    "w_charge": train_on_jet_charge,
    "track_branch": vary_track_branch,
    "w_detector": vary_w_detector,
    "quark_gluon_pt": vary_quark_gluon_pt,
    "higgs_training": vary_higgs_early_stopping,
    "higgs_inputs": vary_higgs_inputs,
    "higgs_cut": vary_higgs_pt_cut,
    "top_inputs": vary_top_standardization,
    "top_matching": vary_top_matching,
}

if __name__ == "__main__":
    study, selected_parts = Study.from_command_line(__doc__, PARTS)
    for part in selected_parts:
        PARTS[part](study)
