"""`Comparison`: several runs evaluated on the same jets."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jetjax.data.columns import Columns
from jetjax.errors import InputError
from jetjax.evaluation.working_points import WorkingPointMetrics
from jetjax.metrics.binary import BinaryMetrics
from jetjax.runs.run import Run
from jetjax.tasks import Task


@dataclass(repr=False)
class Comparison:
    """Several runs evaluated on the same jets. The functions of `jetjax.plots` take it.

    Attributes:
        runs: each run, by name.
        task: the task that the runs share.
        tables: each run's output columns for the jets, by run name.
        sample: the name of the source of the jets.
        note: a description of how the jets were selected from that source.
        mistag: the mistag rate of the working point. A run calibrated for it uses its stored cut.
        mass: the name of the column that is used as the jet mass.
        auxiliary: by run name, the metrics of each of its auxiliary targets.
    """

    runs: dict[str, Run]
    task: Task
    tables: dict[str, Columns]
    sample: str
    note: str
    mistag: float
    mass: str
    auxiliary: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(self.runs)} on {len(self.jets['weight']):,} jets>"

    @property
    def jets(self) -> Columns:
        """A table with the per-jet columns, such as `label`, `weight` and `jet_pt`."""
        return next(iter(self.tables.values()))

    @property
    def radius(self) -> float | None:
        radii = {run.record.radius for run in self.runs.values()}
        return radii.pop() if len(radii) == 1 else None

    @cached_property
    def taggers(self) -> dict[str, Any]:
        """Each run's performance, by name. Its `metrics()` returns the keys of `Run.metrics`."""
        return {name: self.task.evaluate_table(table) for name, table in self.tables.items()}

    @cached_property
    def cuts(self) -> dict[str, WorkingPointMetrics]:
        """Each run at the working point, by name, with a boolean `passes` and `metrics()`."""
        cuts = {}
        for name, run in self.runs.items():
            performance = self.taggers[name]
            if not isinstance(performance, BinaryMetrics):
                raise InputError(
                    f"a working point requires two classes, but {name} has {len(run.classes)}; "
                    "calibrate the run for one signal class"
                )
            stored_cuts = {point.mistag: point.cut for point in getattr(run.task, "points", ())}
            threshold = stored_cuts.get(self.mistag)
            cuts[name] = WorkingPointMetrics(
                performance, self.jets[self.mass], self.mistag, threshold
            )
        return cuts
