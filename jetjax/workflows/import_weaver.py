"""`import_weaver`: convert a ParticleNet or Particle Transformer trained by weaver to a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from jetjax._runtime.files import PathLike, compute_checksum
from jetjax._runtime.progress import log
from jetjax.data.classes import ClassNames, Names
from jetjax.errors import InputError, check_choice, prefix_errors
from jetjax.inputs.labelling import log_signal
from jetjax.io.loading import Data, load
from jetjax.pretrained import published, weaver_scores
from jetjax.pretrained.weaver import (
    JETCLASS_CLASSES,
    JETCLASS_RADIUS,
    build_trained_tagger,
    make_classification_task,
    read_weights,
)
from jetjax.pretrained.weaver_config import WeaverConfig, read_config
from jetjax.pretrained.weaver_options import PUBLISHED_OPTIONS, read_network_options
from jetjax.pretrained.weaver_weights import ConvertedWeights
from jetjax.runs.record import FORMAT_VERSION, Record
from jetjax.runs.run import Run
from jetjax.runs.writing import write_imported_run
from jetjax.taggers import named_tagger
from jetjax.taggers.domain import Domain


def import_weaver(
    weights: PathLike,
    config: PathLike,
    out: PathLike,
    *,
    radius: float | None = None,
    signal: str | None = None,
    options: Mapping[str, Any] | None = None,
    network: PathLike | None = None,
    jets: Data | None = None,
    scores: PathLike | None = None,
    score_column: str | None = None,
    as_published: bool = False,
) -> Run:
    """Convert weaver's weights to a run, without PyTorch and without executing any file.

    Some options, such as ParT's `activation`, leave no trace in the weights. Each must be given in
    `options`, be readable from `network`, or be confirmed by `scores` or `as_published`.

    Args:
        weights: a state dict, such as `net_best_epoch_state.pt`, which gives the layer sizes, and
            ParT's version.
        config: the YAML data config that the net was trained with.
        out: the run directory.
        radius: the jet radius. It defaults to 0.8 for JetClass's classes.
        signal: of two classes, the one whose probability is the score. The default is the class
            that is not named as a background, or else the one that `config` defines as label 1.
            The order of the net's outputs has no effect.
        options: `neighbours` and `use_counts` for ParticleNet. For ParT, `activation`,
            `head_activation`, `pair_activation`, `remove_self_pair`, `block_ids_with_attn_mask`
            and `interleave_heads`, and `heads` for version 2 or 3 without the pair embedding. They
            take precedence over `network`.
        network: weaver's network config, a Python file.
        jets: the jets that `scores` is for, in the same order.
        scores: the output of `weaver --predict`. The import fails unless it agrees within 0.001.
        score_column: the column of `scores`, if it is not one of weaver's. It has the probability
            of every class, or of the signal.
        as_published: confirms that the remaining options are those of the published net.

    Returns:
        The imported run.
    """
    if (jets is None) != (scores is None):
        raise InputError("`jets` and `scores` must be given together")
    weights, config, options = Path(weights), Path(config), dict(options or {})
    with prefix_errors(config):
        data_config = read_config(config)
    interleave_heads = _parse_flag("interleave_heads", options.get("interleave_heads"))
    with prefix_errors(weights):
        list_names = [x.name for x in data_config.lists]
        net, is_legacy = read_weights(weights, list_names, interleave_heads)
        _validate_sizes(net, data_config, config)
    numerics = {"precise_pair_mass": False} if net.tagger == "part" else {}
    for name in options:
        check_choice("option", name, [*PUBLISHED_OPTIONS[net.tagger], *numerics])
        if name in net.options and str(options[name]) != str(net.options[name]):
            raise InputError(f"{weights}: has {name}={net.options[name]}, not {options[name]}")
    options = numerics | options
    if network is not None:
        with prefix_errors(network):
            options = read_network_options(Path(network), net.tagger) | options
    checksum = compute_checksum(weights)
    assumed = _list_assumed_options(net, options, is_legacy)
    if assumed and not (scores or as_published or checksum in published.SHA256.values()):
        raise InputError(
            f"{weights} does not determine the options {assumed}, whose published values are "
            "shown. Confirm them with --as-published, set them with --option or --network, or "
            "verify them with --scores and --jets"
        )
    options.pop("interleave_heads", None)
    with prefix_errors(config):
        task = make_classification_task(_order_outputs(net, data_config, signal))
        tagger = named_tagger(net.tagger, **data_config.tagger_options, **options | net.options)
    if radius is None and task.classes == JETCLASS_CLASSES:
        radius = JETCLASS_RADIUS
    if radius is not None and not 0 < radius < float("inf"):
        raise InputError(f"`radius` must be positive, got {radius}")
    with prefix_errors(weights):
        trained = build_trained_tagger(tagger, net.arrays, task, Domain(radius))
    if jets is not None and scores is not None:
        sample = load(jets)
        with prefix_errors(scores):
            expected = weaver_scores.read_scores(Path(scores), data_config, score_column)
            differences = weaver_scores.measure_differences(
                trained, sample, expected, data_config, skip_ties=net.tagger == "particlenet"
            )
            _check_differences(differences, assumed)
    record = Record(
        FORMAT_VERSION,
        tagger.name,
        tagger.options,
        radius,
        data=checksum,
        task=task,
    )
    log_signal(task)
    return write_imported_run(Path(out), record, trained, weights.name)


def _parse_flag(name: str, value: Any) -> bool | None:
    try:
        return msgspec.convert(value, bool | None, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"option {name} cannot be {value!r}: {error}") from error


def _list_assumed_options(net: ConvertedWeights, known: Mapping[str, Any], is_legacy: bool) -> str:
    """Return NAME=VALUE for each option that affects the scores, and that nothing determines."""
    determined = {*known, *net.options}
    if is_legacy or net.options.get("version") != 1:
        determined.add("interleave_heads")
    if not net.options.get("pair_embedding", True):
        determined |= {"pair_activation", "remove_self_pair", "block_ids_with_attn_mask"}
    if not net.options["hidden"]:
        determined.add("head_activation")
    defaults = PUBLISHED_OPTIONS[net.tagger]
    if net.options.get("version", 1) > 1:
        defaults = defaults | {"pair_activation": False}
    return ", ".join(f"{name}={x}" for name, x in defaults.items() if name not in determined)


def _check_differences(differences: np.ndarray, assumed: str) -> None:
    summary = f"{len(differences)} jets by up to {differences.max():.2g}"
    if not (differences <= weaver_scores.TOLERANCE).all():
        raise InputError(
            f"differs from the imported net on {summary}, above {weaver_scores.TOLERANCE}. Check "
            "the order of the jets, that weaver ran in float32, and the options "
            f"{assumed or 'that were set'}"
        )
    log.info("Verified: the scores differ from weaver's on %s", summary)


def _get_output_layer_name(net: ConvertedWeights) -> str:
    return f"head.layers.{len(net.options['hidden'])}"


def _validate_sizes(net: ConvertedWeights, data_config: WeaverConfig, config_path: Path) -> None:
    output_count = net.arrays[f"{_get_output_layer_name(net)}.bias"].size
    variable_counts = tuple(len(x.variables) for x in data_config.lists)
    class_count = len(data_config.classes)
    if (net.input_counts, output_count) != (variable_counts, class_count):
        actual, expected = (" + ".join(map(str, x)) for x in (net.input_counts, variable_counts))
        raise InputError(
            f"has {actual} inputs and {output_count} outputs, but {config_path} has "
            f"{expected} inputs and {class_count} classes"
        )


def _order_outputs(net: ConvertedWeights, data_config: WeaverConfig, signal: str | None) -> Names:
    """Reorder a binary net's outputs in place as (background, signal), and return the classes."""
    classes = data_config.classes
    if len(classes) > 2:
        if signal:
            raise InputError(f"`signal` requires a net with 2 classes, got {len(classes)}")
        return classes
    if signal:
        check_choice("class", signal, classes)
    names = ClassNames.infer(classes, stated=signal or None, label_one=data_config.positive_class)
    ordered = tuple(names.order_signal_last())
    if ordered != classes:
        for parameter in ("kernel", "bias"):
            key = f"{_get_output_layer_name(net)}.{parameter}"
            net.arrays[key] = net.arrays[key][..., ::-1]
    return ordered
