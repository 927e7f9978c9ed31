"""Evaluate the published weights of arXiv:1911.02020, without training, on generated jets.

First copy the authors' two weight files from github.com/kfjack/2PCNN to the `--work` directory.
"""

import jetjax
from study import TASKS, Study, select_metrics

WEIGHT_FILE_TAGS = {"W vs quark": "w", "top vs quark": "t"}

if __name__ == "__main__":
    study, _ = Study.from_command_line(__doc__)
    jet_count = {"smoke": 50, "workstation": 1500, "paper": 20_000}[study.scale]
    for task, tag in WEIGHT_FILE_TAGS.items():
        run_directory = study.work_directory / "runs" / f"published_{tag}"
        if not run_directory.exists():
            weights_path = study.work_directory / f"wgts_2pcnn_fatjet_{tag}_vs_q.h5"
            jetjax.import_2pcnn(weights_path, run_directory)
        stores = [
            jetjax.generate(x, jet_count, study.get_store_path(f"few_{x}"), detector="cms")
            for x in TASKS[task][1:]
        ]
        metrics = jetjax.evaluate(run_directory, stores).metrics
        row = {"task": task, "tagger": "2pcnn", **select_metrics(metrics, ["auc"])}
        study.write_rows("published_2pcnn", [row | {"jets": metrics["jets"]}])
