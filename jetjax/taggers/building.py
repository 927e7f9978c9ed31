"""`build_model`: an untrained model from a tagger's name or definition."""

from dataclasses import replace
from typing import Any

import numpy as np

from jetjax.data.sample import Sample
from jetjax.errors import InputError, check_minimum
from jetjax.taggers import get_option_names, named_tagger
from jetjax.taggers.input_fitting import fit_input_options
from jetjax.taggers.model import Model, Scaling
from jetjax.taggers.preprocessing import fit_scaling
from jetjax.taggers.tagger import Tagger
from jetjax.tasks import BinaryClassification, MulticlassClassification, Task


def build_model(
    tagger: Tagger | str,
    class_count: int = 2,
    seed: int = 0,
    *,
    sample: Sample | None = None,
    **options: Any,
) -> Model:
    """Create an untrained model, for a training loop of your own.

    Args:
        tagger: a `Tagger`, or the name of a built-in one.
        class_count: the number of logits per jet.
        seed: determines the initial weights and the dropout masks.
        sample: the training jets. They provide the option `radius`, and the means and deviations
            for a tagger that standardizes its features. Without them, no feature is standardized.
        options: the options of a built-in tagger, as for `named_tagger`. `extra_inputs` and
            `collections` are fitted to `sample`, as by `fit_inputs`.

    Returns:
        An `nnx.Module` in training mode; `model.eval()` disables dropout and freezes the batch
        statistics. `model(jets)` gives logits of shape (jet_count, class_count), or (jet_count,)
        for a net of your own with a single logit.

    >>> from jetjax import Jets
    >>> jets = Jets.from_ptetaphim([[300.0, 200.0]], [[0.1, -0.1]], [[0.0, 0.2]])
    >>> build_model("efn", class_count=3)(jets).shape
    (1, 3)
    """
    check_minimum("class_count", class_count, 2)
    if isinstance(tagger, str):
        definition = define_tagger(tagger, options, sample)
    elif options:
        raise InputError(f"the option {min(options)!r} requires the name of a tagger, not a Tagger")
    else:
        definition = replace(tagger, name=None, options={})  # it may differ from the built-in
    task: Task = BinaryClassification()
    if class_count > 2:
        classes = tuple(f"class_{label}" for label in range(class_count))
        task = MulticlassClassification(classes).select_background(None)
    scaling: Scaling = ()
    if sample is not None and definition.standardize:
        scaling = fit_scaling(definition.features, sample, np.arange(len(sample)))
    initialize = Model.initialize_compiled if isinstance(tagger, str) else Model
    model = initialize(definition, scaling, seed, task)
    model.train()
    return model


def define_tagger(name: str, options: dict[str, Any], sample: Sample | None) -> Tagger:
    """Call `named_tagger`, with the radius of `sample` if the tagger needs one."""
    if "radius" in get_option_names(name) and "radius" not in options:
        if sample is None or sample.radius is None:
            raise InputError(f"{name} requires `radius`, or a `sample` that states its jet radius")
        options = options | {"radius": sample.radius}
    if sample is not None:
        options = fit_input_options(sample, options)
    return named_tagger(name, **options)
