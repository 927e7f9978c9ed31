"""Compare images, N-subjettiness and particle-level taggers under pile-up, on the CMS detector.

Every scenario has the same hard events, and every mitigation the same detected particles.
"""

from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice, pairwise

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from flax import nnx

import jetjax
from jetjax import features
from jetjax.data.hashing import compute_digest
from jetjax.metrics.binary import SortedScores
from jetjax.simulation import particle_flow, pileup, pythia
from jetjax.simulation.jet_finding import find_jets
from jetjax.simulation.mitigation import mitigate_pileup, parse_mitigation
from jetjax.simulation.recipe import load_recipe
from jetjax.simulation.visibility import is_visible
from study import SPLIT_NAMES, TASKS, Study

TASK = "top vs quark"
MITIGATIONS = {"none": [], "CHS + SoftKiller": ["chs", "soft_killer"], "PUPPI": ["puppi"]}
SCENARIOS = [(0, "none"), *((count, name) for count in (50, 140) for name in MITIGATIONS)]
# By scale: the events per chunk, and each class's training, validation and test chunks.
CHUNKS = {"smoke": (32, (1, 1, 1)), "workstation": (512, (5, 1, 2)), "paper": (2048, (70, 10, 20))}
BASELINE = "nbody"
# Each tagger's settings at the workstation scale, which were fixed before any test jet was scored.
TAGGER_SETTINGS = {
    "nbody": {"patience": 10},
    "cnn": {"epochs": 8, "schedule": "cosine"},
    "2pcnn": {"epochs": 3, "schedule": "cosine"},
    "lgatr": {"epochs": 2, "optimizer": "muon"},
}
COSTLY_TAGGERS = ("2pcnn", "lgatr")  # at the workstation scale, they omit SoftKiller
REPLICA_COUNT = 200

LEARNING_SCENARIO = (50, "none")
LEARNING_TASK = "50, PUPPI within the jet"
# The PUPPI parameters that are learned: they start at about the defaults for 50 collisions.
INITIAL_PUPPI = {"radius": 0.4, "neutral_pt_min": 0.7}
PARAMETER_SCALE = 20  # Adam moves each logarithm this many times as fast as a weight of the net


def get_chunk_path(study, scenario, recipe_name, chunk):
    count, mitigation = scenario
    return study.get_store_path(f"pileup {count}, {mitigation}") / f"{recipe_name}-{chunk}"


def simulate_chunk(study, recipe_name, chunk):
    """Write one store per scenario. No two chunks share an event or a pile-up collision."""
    paths = {x: get_chunk_path(study, x, recipe_name, chunk) for x in SCENARIOS}
    if all(path.exists() for path in paths.values()):
        return
    recipe = load_recipe(recipe_name)
    seed = int(compute_digest(f"{recipe_name} {chunk}".encode()), 16)
    settings = pileup.build_minimum_bias_settings(recipe.pythia)
    overlays = {x: pileup.PileupOverlay(settings, x, seed) for x in {x for x, _ in SCENARIOS} if x}
    samples = {scenario: [] for scenario in SCENARIOS}
    batches = pythia.generate_events(recipe.pythia, seed, pileup.EVENTS_PER_POOL)
    for events in islice(batches, CHUNKS[study.scale][0] // pileup.EVENTS_PER_POOL):
        hard = events.particles[is_visible(events.particles.pdg_id)]
        variants = {0: replace(events, particles=hard)}
        variants |= {count: x.add_pileup(variants[0]) for count, x in overlays.items()}
        detected = {count: particle_flow.simulate_detector(x, 0) for count, x in variants.items()}
        for count, mitigation in SCENARIOS:
            particles = mitigate_pileup(detected[count], parse_mitigation(MITIGATIONS[mitigation]))
            mitigated = replace(variants[count], particles=particles, is_detected=True)
            samples[count, mitigation].append(find_jets(mitigated, recipe.jets, hard)[0])
    for scenario, path in paths.items():
        if not path.exists():
            jetjax.save(jetjax.Sample.concatenate(samples[scenario]), path)
    print(f"Simulated {recipe_name}, chunk {chunk}", flush=True)


def simulate_jets(study):
    for chunk in range(sum(CHUNKS[study.scale][1])):
        for recipe_name in TASKS[TASK][1:]:
            simulate_chunk(study, recipe_name, chunk)


@lru_cache(maxsize=1)
def load_splits(study, scenario):
    """Return the labeled jets of `scenario` as the arguments `data`, `val` and `test`."""

    def load_chunk(recipe_name, label, chunk):
        sample = jetjax.load(get_chunk_path(study, scenario, recipe_name, chunk))
        return sample.replace(labels=np.full(len(sample), label))

    classes = list(zip(TASKS[TASK][1:], (1, 0), strict=True))
    bounds = pairwise(np.cumsum([0, *CHUNKS[study.scale][1]]))
    return {
        name: jetjax.Sample.concatenate(
            [load_chunk(*x, chunk) for x in classes for chunk in range(start, stop)]
        ).in_memory(["charge", "vertex"])
        for name, (start, stop) in zip(SPLIT_NAMES, bounds, strict=True)
    }


def train_tagger(study, scenario, tagger, name, **settings):
    settings = {"smoke": {"epochs": 1}, "workstation": settings, "paper": {}}[study.scale]
    name = f"pileup {format_scenario(scenario)}, {name}"
    return study.train_tagger(TASK, tagger, name, **load_splits(study, scenario) | settings)


def format_scenario(scenario):
    return "{}, {}".format(*scenario)


def compute_replicas(run):
    """Return rows of (AUC, rejection at 50%): the nominal one, and then each bootstrap replica's.

    The unit of resampling is the pile-up pool. Its weight depends only on its id, so the replicas
    of all taggers and scenarios are paired.
    """
    table = run.test_scores
    pools, index = np.unique(table["event_id"] // pileup.EVENTS_PER_POOL, return_inverse=True)
    counts = np.array([np.random.default_rng(x).standard_exponential(REPLICA_COUNT) for x in pools])
    scores = SortedScores(table["logit"], table["label"])
    factors = [1, *counts[index].T]
    curves = (scores.compute_roc(table["weight"] * factor) for factor in factors)
    return np.array([(x.auc(), 1 / max(x.interpolate_background(0.5), 1e-6)) for x in curves])


def summarize_replicas(name, replicas):
    return {name: round(replicas[0], 5), f"{name}_error": round(replicas[1:].std(ddof=1), 5)}


def summarize_run(study, task, name, run, **differences):
    """Return a row of results. Each of `differences` is the replicas of a difference of AUCs."""
    row = study.summarize_run(TASK, run) | {"task": task, "tagger": name}
    row = {key: x for key, x in row.items() if not key.startswith(("accuracy", "rejection_70"))}
    auc, rejection = compute_replicas(run).T
    for key, replicas in ({"auc": auc, "rejection_50": rejection} | differences).items():
        row |= summarize_replicas(key, replicas)
    return row


def compare_tagger(study, tagger):
    """Train `tagger` in each scenario, and compare it with the baseline and with no pile-up."""
    is_reduced = study.scale == "workstation" and tagger in COSTLY_TAGGERS
    for scenario in SCENARIOS[:: 3 if study.is_smoke else 1]:
        if is_reduced and "soft_killer" in MITIGATIONS[scenario[1]]:
            continue
        runs = [
            train_tagger(study, x, name, name, **TAGGER_SETTINGS[name])
            for x in (SCENARIOS[0], scenario)
            for name in (BASELINE, tagger)
        ]
        clean_baseline, clean, baseline, auc = (compute_replicas(run)[:, 0] for run in runs)
        differences = {
            "change": auc - clean,
            "gap": auc - baseline,
            "gap_change": (auc - baseline) - (clean - clean_baseline),
        }
        row = summarize_run(study, format_scenario(scenario), tagger, runs[-1], **differences)
        study.write_rows("pileup", [row | {"pileup": scenario[0], "mitigation": scenario[1]}])


def describe_jets(study):
    """Record the size and the mass response of the top jets of each scenario."""
    for scenario in SCENARIOS:
        sample = load_splits(study, scenario)["data"]
        columns = sample[sample.labels == 1].columns()
        low, median, high = np.percentile(columns["jet_mass"] - columns["true_mass"], [16, 50, 84])
        row = {
            "task": format_scenario(scenario),
            "tagger": "none",
            "pileup": scenario[0],
            "mitigation": scenario[1],
            "constituents": round(float(columns["jet_nparticles"].mean()), 1),
            "mass_shift": round(float(median), 1),
            "mass_resolution": round(float(high - low) / 2, 1),
        }
        study.write_rows("pileup_jets", [row])


def compute_mitigated_basis(jets, **options):
    """Return the inputs of `nbody`, after PUPPI on the constituents of each jet alone."""
    return jetjax.named_tagger(BASELINE).features(features.puppi(jets, **options))


class LearnedPuppi(nnx.Module):
    def __init__(self):
        self.offsets = nnx.Param(jnp.zeros(len(INITIAL_PUPPI)))

    def compute_options(self):
        factors = jnp.exp(PARAMETER_SCALE * self.offsets[...])
        return {key: x * factors[index] for index, (key, x) in enumerate(INITIAL_PUPPI.items())}

    def __call__(self, jets):
        return compute_mitigated_basis(jets, smoothing=0.2, **self.compute_options())


def learn_puppi(study):
    """Train smooth PUPPI together with the net, and then a new net for each exact PUPPI."""

    def train_with_features(name, function, **settings):
        tagger = replace(jetjax.named_tagger(BASELINE), features=function)
        return train_tagger(study, LEARNING_SCENARIO, tagger, f"{name} PUPPI", **settings)

    subsets = {name: x[::2] for name, x in load_splits(study, LEARNING_SCENARIO).items()}
    joint_run = train_with_features(
        "joint", LearnedPuppi(), epochs=2, batch_size=32, schedule="cosine", **subsets
    )
    learned = {
        key: round(float(x), 3) for key, x in joint_run.tagger.features.compute_options().items()
    }
    variants = {"initial": INITIAL_PUPPI, "learned": learned}
    runs = {
        name: train_with_features(
            name, partial(compute_mitigated_basis, **options), **TAGGER_SETTINGS[BASELINE]
        )
        for name, options in variants.items()
    }
    learned_auc = compute_replicas(runs["learned"])[:, 0]
    for name, run in runs.items():
        gap = compute_replicas(run)[:, 0] - learned_auc
        row = summarize_run(study, LEARNING_TASK, name, run, gap=gap)
        study.write_rows("pileup_learned", [row | variants[name]])


def draw_figure(study):
    rows = study.read_rows("pileup")
    figure, panels = plt.subplots(1, len(MITIGATIONS), figsize=(10, 3.6), sharey=True)
    for axes, mitigation in zip(panels, MITIGATIONS, strict=True):
        for index, tagger in enumerate(TAGGER_SETTINGS):
            points = sorted(
                (row["pileup"] + 2 * (index - 2), row["auc"], row["auc_error"])
                for row in rows
                if row["tagger"] == tagger
                and (row["mitigation"] == mitigation or not row["pileup"])
            )
            if len(points) > 1:
                style = {"fmt": "osD^v"[index] + "-", "color": f"C{index}", "markersize": 4}
                axes.errorbar(*np.transpose(points), label=tagger, **style)
        title = "No mitigation" if mitigation == "none" else mitigation
        axes.set(title=title, xlabel="Mean pile-up collisions", xticks=[0, 50, 140])
        axes.grid(alpha=0.3)
    panels[0].set(ylabel="AUC, top against light-quark jets")
    panels[0].legend()
    study.save_figure(figure, "pileup")


if __name__ == "__main__":
    study, parts = Study.from_command_line(__doc__, [*TAGGER_SETTINGS, "learned"])
    simulate_jets(study)
    describe_jets(study)
    for part in parts:
        if part == "learned":
            learn_puppi(study)
        else:
            compare_tagger(study, part)
            draw_figure(study)
