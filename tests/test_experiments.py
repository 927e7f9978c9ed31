"""Runs the experiment scripts at their smallest scale."""

import json
import runpy
from pathlib import Path

import pytest

SCRIPTS_DIRECTORY = Path(__file__).parents[1] / "experiments"
# Each command line, a result file, a tagger that it must list, and a figure.
SCRIPTS = [
    ("same_jets", "same_jets", "efn", "same_jets_roc"),
    ("irc_safety", "irc_safety", "efn", "irc_safety"),
    ("images_paper", "papers", "cnn1+mass", "images_paper_roc"),
    ("pairs_paper", "papers", "2pcnn-full, smeared", "pair_spectra"),
    ("gaps --only top_matching", "gaps", "3-body+mass, a quarter, unmatched", None),
    ("recipes", "recipes", "pfn", None),
    ("pair_design", "pair_design", "all", None),
    ("flat_background", "flat_background", "calibrated", "flat_background_mass"),
    ("detector_response", "detector_response", "neutral response", "detector_response"),
    ("robustness", "robustness", "efn", "robustness"),
    ("learned_exponents", "learned_exponents", "learned betas, seed 0", "learned_exponents"),
    ("autoencoder", "autoencoder", "autoencoder", "autoencoder"),
    ("pileup --only nbody learned", "pileup_learned", "learned", "pileup"),
]


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("experiments")


@pytest.mark.release
@pytest.mark.parametrize(
    ("script", "table", "tagger", "figure"),
    SCRIPTS,
)
def test_script_writes_results_at_smoke_scale(
    monkeypatch, work_directory, script, table, tagger, figure
):
    monkeypatch.syspath_prepend(SCRIPTS_DIRECTORY)
    script, *flags = script.split()
    monkeypatch.setattr(
        "sys.argv", [script, *flags, "--scale", "smoke", "--work", str(work_directory)]
    )
    runpy.run_path(str(SCRIPTS_DIRECTORY / f"{script}.py"), run_name="__main__")
    rows = json.loads((work_directory / "results" / f"{table}.json").read_text())
    assert tagger in [row["tagger"] for row in rows]
    assert figure is None or (work_directory / "results" / f"{figure}.png").exists()
