"""`demo`: simulate jets, train taggers and write a report."""

import warnings
from functools import partial
from pathlib import Path

import jax
from joblib import cpu_count

from jetjax._runtime.files import PathLike
from jetjax._runtime.progress import log, show_progress
from jetjax._runtime.workers import map_on_workers
from jetjax.evaluation.reports.page import REPORT_FILENAME
from jetjax.workflows.compare import compare
from jetjax.workflows.generate import generate
from jetjax.workflows.train import train

# The slow taggers get few epochs and start first, so that the workers finish together.
_TRAINING_SETTINGS: dict[str, dict] = {
    "2pcnn": {"epochs": 5, "schedule": "cosine", "learning_rate": 0.01, "batch_size": 32},
    "cnn": {"epochs": 4, "schedule": "cosine", "learning_rate": 0.002, "batch_size": 50},
    "nbody": {},
    "tjet": {},
}


def demo(out: PathLike = "demo", jets: int = 4000) -> Path:
    """Simulate top and QCD jets, train four taggers on them, and write a comparison report.

    Args:
        out: the output directory. A repeated call skips the completed steps.
        jets: the number of jets of each class.

    Returns:
        The path of the report.
    """
    out = Path(out)
    stores = [generate(recipe, jets, out / "data" / recipe) for recipe in ("top_500", "qcd_500")]
    # Compilation is single-threaded, so CPU runs train in parallel. An accelerator is not shared.
    worker_count = (
        min(cpu_count(), len(_TRAINING_SETTINGS)) if jax.default_backend() == "cpu" else 1
    )
    runs = [out / "runs" / name for name in _TRAINING_SETTINGS]
    with show_progress("Training taggers", len(runs)) as bar, warnings.catch_warnings():
        # joblib mistakes JAX's memory use for a leak, and restarts the worker between taggers.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs")
        aucs = map_on_workers(partial(_train_tagger, stores), runs, worker_count, None)
        for run, auc in zip(runs, aucs, strict=True):
            log.info("%s: test AUC %.4f", run.name, auc)
            bar.advance(1)
    return out / REPORT_FILENAME if (out / REPORT_FILENAME).exists() else compare(runs, out)


def _train_tagger(stores: list[Path], run: Path) -> float:
    """Train the tagger that the directory `run` is named after, and return its test AUC."""
    return train(run.name, stores, run, **_TRAINING_SETTINGS[run.name]).metrics["auc"]
