"""Evaluate the published ParticleNets, without training, on generated JetClass-like jets."""

import numpy as np

import jetjax
from study import Study, select_metrics

CLASSES = ("qcd", "hbb", "hcc", "hgg", "h4q", "hqql", "zqq", "wqq", "tbqq", "tbl")

if __name__ == "__main__":
    study, _ = Study.from_command_line(__doc__)
    jet_count = {"smoke": 20, "workstation": 500, "paper": 20_000}[study.scale]
    stores = [
        jetjax.generate(recipe, jet_count, study.get_store_path(recipe), detector="cms-tracks")
        for recipe in (f"jetclass_{x}" for x in CLASSES)
    ]
    for name in ("particlenet-kin", "particlenet-kinpid", "particlenet-full"):
        metrics = jetjax.evaluate(name, stores).metrics
        recalls = np.diag(metrics["confusion"]).round(3).tolist()
        row = {
            "task": "ten classes",
            "tagger": name,
            "jets": metrics["jets"],
            **select_metrics(metrics, ("accuracy", "auc")),
            "right": dict(zip(jetjax.load_tagger(name).classes, recalls, strict=True)),
        }
        study.write_rows("jetclass", [row])
