"""Evaluating a trained model on the test split, and completing its run."""

from collections import OrderedDict

import numpy as np

from jetjax._runtime import hosts
from jetjax.data.columns import Columns
from jetjax.data.deduplication import JetIndex
from jetjax.data.sample import Sample
from jetjax.evaluation.auxiliary import compute_auxiliary_metrics
from jetjax.evaluation.images import compute_average_images
from jetjax.evaluation.pair_analysis import count_live_filters
from jetjax.evaluation.tables import MATCHED_WEIGHT, compute_evaluation_columns, compute_metrics
from jetjax.runs.writing import RunWriter
from jetjax.taggers.domain import Domain
from jetjax.taggers.model import Model
from jetjax.taggers.trained import TrainedTagger
from jetjax.training.splits import Splits


def write_results(
    writer: RunWriter,
    model: Model,
    splits: Splits[Sample],
    seen: JetIndex,
    matched_weights: np.ndarray | None,
) -> TrainedTagger:
    """Write the weights of `model` and its results on `splits.test`, and finish the run.

    Args:
        seen: the jets that influenced the weights, which later evaluations exclude.
        matched_weights: for the test jets, weights that give all classes one pT spectrum.
    """
    train, _, test = splits
    tagger = TrainedTagger(model, Domain.from_sample(train[train.weights != 0]))
    table: Columns = hosts.map_sharded(  # JAX would sort the keys of a plain dict
        lambda rows: OrderedDict(compute_evaluation_columns(tagger, test[rows])),
        np.arange(len(test)),
    )
    if matched_weights is not None:
        table[MATCHED_WEIGHT] = matched_weights
    metrics = compute_metrics(tagger.task, table) | count_live_filters(tagger, test)
    metrics |= hosts.broadcast_from_primary(lambda: compute_auxiliary_metrics(tagger, test))
    writer.write_test_results(table, metrics, compute_average_images(tagger, test))
    writer.write_probe(tagger, test)
    jet_counts = {name: len(sample) for name, sample in splits._asdict().items()}
    writer.finish_run(tagger, train.name, jet_counts, seen)
    return tagger
