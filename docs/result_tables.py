"""The manual's tables of physics results, from experiments/results.

Each `tabulate_*` function yields the header, and then the rows.
"""

import json
from functools import partial
from operator import itemgetter
from pathlib import Path

from docs.speed_tables import format_duration

RESULTS_DIRECTORY = Path(__file__).parents[1] / "experiments" / "results"
PT_WINDOW_TASKS = ("top 350-400 GeV", "top 500-550 GeV", "top 1300-1400 GeV")
HEADLINE_TAGGERS = {
    "top 500-550 GeV": ("5-body+mass", "cnn1+mass"),
    "top vs quark": ("2pcnn", "2pcnn-full", "tjet"),
    "W vs quark": ("2pcnn",),
    "Higgs vs quark": ("2pcnn-full",),
}
# The displayed text for parts of the ablations' stored names.
ABLATION_LABELS = {
    "a quarter": "25% of jets",
    "the authors' start": "the authors' initialization",
    "FastJet's order": "FastJet's constituent order",
    "unmatched": "no truth matching",
    "unscaled": "unscaled inputs",
}


def load_results(name):
    return json.loads((RESULTS_DIRECTORY / f"{name}.json").read_text())


def format_with_error(row, key, digits=4):
    return f"{row[key]:.{digits}f} ± {row[f'{key}_error']:.{digits}f}"


def format_percent_with_error(row, key):
    return f"{100 * row[key]:.1f} ± {100 * row[f'{key}_error']:.1f}%"


def format_percent_range(fractions):
    return f"{100 * min(fractions):.1f} to {100 * max(fractions):.1f}%"


def format_rejection(row, efficiency_percent):
    """Format the background rejection. An error of 0 marks a lower bound."""
    key = f"rejection_{efficiency_percent}"
    if key not in row:
        return ""
    return format_with_error(row, key, 0) if row[f"{key}_error"] else f"> {row[key]:.0f}"


def format_auc_comparison(row, digits=4):
    """Return three cells: the measured AUC, the published AUC and their difference."""
    measured, published = format_with_error(row, "auc"), row["published_auc"]
    if published is None:
        return measured, "", ""
    return measured, f"{published:.{digits}f}", f"{row['auc'] - published:+.{digits}f}"


def format_pt_window(task):
    return task.removeprefix("top ")


def index_paper_results():
    return {(row["task"], row["tagger"]): row for row in load_results("papers")}


def tabulate_images_paper():
    yield "Jet pT", "Tagger", "AUC", "Published AUC", "Difference", "Epochs"
    for task in PT_WINDOW_TASKS:
        for row in load_results("papers"):
            if row["task"] == task and row["published_auc"]:
                aucs = format_auc_comparison(row)
                yield format_pt_window(task), row["tagger"], *aucs, row["epochs"]


def tabulate_pairs_paper():
    auc_titles = "AUC", "Published AUC", "Difference"
    yield "Task", "Tagger", *auc_titles, "Accuracy", "Published accuracy", "Epochs"
    for row in load_results("papers"):
        if row["task"] not in PT_WINDOW_TASKS:
            task = f"{row['task']} (indicative)" if row.get("indicative") else row["task"]
            published_accuracy = f"{row['published_accuracy']:.3f}" if row["published_auc"] else ""
            accuracies = f"{row['accuracy']:.3f}", published_accuracy
            yield task, row["tagger"], *format_auc_comparison(row, 3), *accuracies, row["epochs"]


def tabulate_headline_results():
    yield "Task", "Tagger", "AUC", "Published AUC"
    rows = index_paper_results()
    for task, taggers in HEADLINE_TAGGERS.items():
        for tagger in taggers:
            row = rows[task, tagger]
            yield task, tagger, format_with_error(row, "auc"), row["published_auc"]


def tabulate_gluon_ratios():
    yield "Jet pT", "Gluon jets / quark jets", "Published ratio"
    rows = load_results("gluon_ratios")
    for row in sorted(rows, key=lambda row: PT_WINDOW_TASKS.index(row["task"])):
        ratio = f"{row['ratio']:.3f} ± {row['error']:.3f}"
        yield format_pt_window(row["task"]), ratio, row["published"]


def tabulate_aucs_by_net():
    rows = index_paper_results()
    nets = [*(f"{m}-body" for m in range(2, 9)), "cnn", "cnn1"]
    yield "Jet pT", "Mass input", *nets
    for task in PT_WINDOW_TASKS:
        for has_mass, suffix in (("no", ""), ("yes", "+mass")):
            aucs = (f"{rows[task, net + suffix]['auc']:.3f}" for net in nets)
            yield format_pt_window(task), has_mass, *aucs


def tabulate_ablations():
    yield "Task", "Tagger and change", "AUC", "Epochs"
    for row in load_results("gaps"):
        label = ", ".join(ABLATION_LABELS.get(part, part) for part in row["tagger"].split(", "))
        yield row["task"], label, format_with_error(row, "auc"), row["epochs"]


def tabulate_tagger_comparison(name):
    rows = sorted(load_results(name), key=itemgetter("auc"))
    has_costs = "training_seconds" in rows[0]
    titles = "Tagger", "AUC", "Rejection at 50%", "Rejection at 70%", "Parameters", "Epochs"
    yield titles + (("Training jets", "Training time", "Scoring time") if has_costs else ())
    for row in rows:
        rejections = format_rejection(row, 50), format_rejection(row, 70)
        cells = [f"{row['parameters']:,}", row["epochs"]]
        if has_costs:
            times = (format_duration(row[f"{x}_seconds"]) for x in ("training", "scoring"))
            cells += [f"{row['train_jets']:,}", *times]
        yield row["tagger"], format_with_error(row, "auc"), *rejections, *cells


def tabulate_recipes():
    losses = {(x["tagger"], x["task"]): x["validation_loss"] for x in load_results("recipes")}
    taggers, recipes = (list(dict.fromkeys(x)) for x in zip(*losses, strict=True))
    yield "Tagger", *recipes
    for tagger in taggers:
        yield f"`{tagger}`", *(f"{losses[tagger, recipe]:.3f}" for recipe in recipes)


def tabulate_jetclass_models():
    yield "Model", "Accuracy", "AUC"
    for row in sorted(load_results("jetclass"), key=itemgetter("accuracy")):
        accuracy = format_with_error(row, "accuracy", 3)
        yield f"`{row['tagger']}`", accuracy, format_with_error(row, "auc")


def tabulate_flat_background():
    rate_titles = "Mistag rate by mass quintile", "Mistag rate by pT quintile", "Spread"
    yield "Tagger", "AUC", "Rejection at 50%", "Signal efficiency", *rate_titles
    for row in sorted(load_results("flat_background"), key=itemgetter("spread"), reverse=True):
        yield (
            row["tagger"],
            format_with_error(row, "auc", 3),
            format_rejection(row, 50),
            format_percent_with_error(row, "efficiency"),
            format_percent_range(row["by_sd_mass"]),
            format_percent_range(row["by_jet_pt"]),
            format_percent_with_error(row, "spread"),
        )


def tabulate_detector_response():
    yield "True response", "Fit by gradient descent", "Fit by a scan in steps of 0.005"
    for row in load_results("detector_response"):
        yield [f"{row[key]:.3f}" for key in ("true", "descent", "scan")]


def tabulate_pair_design():
    yield "Options enabled", "Validation loss"
    for row in sorted(load_results("pair_design"), key=itemgetter("validation_loss"), reverse=True):
        yield row["tagger"], f"{row['validation_loss']:.4f}"


def tabulate_learned_exponents():
    yield "Run", "Exponents", "AUC"
    for row in load_results("learned_exponents"):
        exponents = ", ".join(f"{beta:.2f}" for beta in row["betas"])
        yield row["tagger"], exponents, format_with_error(row, "auc")


def tabulate_autoencoder():
    yield "Score", "AUC", "Rejection at 50%", "AUC at 145 to 205 GeV", "Correlation with the mass"
    for row in load_results("autoencoder"):
        auc, window_auc = (format_with_error(row, key, 3) for key in ("auc", "window_auc"))
        rejection = format_with_error(row, "rejection_50", 1)
        yield row["tagger"], auc, rejection, window_auc, f"{row['mass_correlation']:.2f}"


def tabulate_published_2pcnn():
    yield "Task", "AUC", "Jets"
    for row in load_results("published_2pcnn"):
        yield row["task"], format_with_error(row, "auc", 3), f"{row['jets']:,}"


def load_pileup_results(name):
    """Return the rows of the pile-up study, by collision count and then with none first."""
    rows = load_results(name)
    return sorted(rows, key=lambda x: (x["pileup"], x["mitigation"] != "none", x["mitigation"]))


def format_difference(row, key):
    return f"{row[key]:+.3f} ± {row[f'{key}_error']:.3f}"


def tabulate_pileup_aucs():
    taggers = "nbody", "cnn", "2pcnn", "lgatr"
    yield "N", "Mitigation", *taggers
    rows = {(row["task"], row["tagger"]): row for row in load_results("pileup")}
    for scenario in load_pileup_results("pileup_jets"):
        cells = (rows.get((scenario["task"], tagger)) for tagger in taggers)
        aucs = (format_with_error(row, "auc", 3) if row else "" for row in cells)
        yield scenario["pileup"], scenario["mitigation"], *aucs


def tabulate_pileup_gaps():
    jet_titles = "Constituents", "Mass shift [GeV]", "Mass resolution [GeV]"
    auc_titles = "nbody: change from N = 0", "cnn - nbody", "Its change from N = 0"
    yield "N", "Mitigation", *jet_titles, *auc_titles
    rows = {(row["task"], row["tagger"]): row for row in load_results("pileup")}
    for jets in load_pileup_results("pileup_jets"):
        nbody, cnn = (rows[jets["task"], tagger] for tagger in ("nbody", "cnn"))
        yield (
            jets["pileup"],
            jets["mitigation"],
            f"{jets['constituents']:.0f}",
            f"{jets['mass_shift']:+z.0f}",
            f"{jets['mass_resolution']:.0f}",
            format_difference(nbody, "change") if jets["pileup"] else "",
            format_difference(cnn, "gap"),
            format_difference(cnn, "gap_change") if jets["pileup"] else "",
        )


def tabulate_learned_puppi():
    yield "Parameters", "`radius`", "`neutral_pt_min` [GeV]", "AUC", "Difference from learned"
    rows = {row["tagger"]: row for row in load_results("pileup_learned")}
    for name in ("initial", "learned"):
        row = rows[name]
        parameters = (f"{row[key]:.2f}" for key in ("radius", "neutral_pt_min"))
        gap = "" if name == "learned" else format_difference(row, "gap")
        yield name, *parameters, format_with_error(row, "auc", 3), gap


# By the name in a page's `<!-- table: NAME -->` comment.
TABLES = {
    "autoencoder": tabulate_autoencoder,
    "detector_response": tabulate_detector_response,
    "every_net": tabulate_aucs_by_net,
    "flat_background": tabulate_flat_background,
    "gaps": tabulate_ablations,
    "gluon_ratios": tabulate_gluon_ratios,
    "headline": tabulate_headline_results,
    "images_paper": tabulate_images_paper,
    "jetclass": tabulate_jetclass_models,
    "learned_exponents": tabulate_learned_exponents,
    "pair_design": tabulate_pair_design,
    "pairs_paper": tabulate_pairs_paper,
    "pileup_aucs": tabulate_pileup_aucs,
    "pileup_gaps": tabulate_pileup_gaps,
    "pileup_learned": tabulate_learned_puppi,
    "published_2pcnn": tabulate_published_2pcnn,
    "recipes": tabulate_recipes,
    **{
        name: partial(tabulate_tagger_comparison, name)
        for name in ("same_jets", "long_training", "pretrained")
    },
}
