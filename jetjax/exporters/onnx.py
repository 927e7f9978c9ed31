"""Exporting a tagger to ONNX, either from four-momenta or from its features."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jetjax.errors import InputError
from jetjax.exporters.inputs import (
    Arrays,
    AuxiliaryOutputs,
    build_jets,
    declare_shapes,
    infer_output_axes,
    make_positional,
    make_symbolic_shapes,
    select_used_arrays,
)
from jetjax.taggers.model import PrecomputedFeatures
from jetjax.taggers.trained import TrainedTagger

_TOLERANCE = 1e-4
_MAX_EXACT_INTEGER = 2**24  # in float32
_FIELD_DESCRIPTIONS = {
    "p4": "px, py, pz and E in GeV; constituents in any order, padded with zeros",
    "charge": "in units of the proton's",
    "vertex": "x, y and z of the production vertex in mm",
    "pdg_id": "the PDG particle code",
}


class Export(NamedTuple):
    """A serialized model, with example inputs and their expected outputs."""

    content: bytes
    inputs: Arrays
    outputs: Arrays


def export_tagger(
    tagger: TrainedTagger, jets: Arrays, auxiliary: AuxiliaryOutputs | None = None
) -> Export:
    """Export the features and the net, and verify the model on the example `jets`."""

    def compute_outputs(arrays: Arrays) -> dict[str, Any]:
        inputs = build_jets(arrays)
        return _name_outputs(tagger, tagger.plain_logit(inputs), auxiliary, inputs)

    descriptions = {x: _FIELD_DESCRIPTIONS.get(x.rpartition(".")[2]) for x in jets}
    fields = (f"{x}: {text or 'as in the training data'}" for x, text in descriptions.items())
    return _export_and_verify(
        tagger,
        compute_outputs,
        jets,
        make_symbolic_shapes(jets),
        _compute_expected_outputs(tagger, jets, auxiliary),
        f"Inputs: {'; '.join(fields)}",
    )


def export_net(
    tagger: TrainedTagger, jets: Arrays, description: str, auxiliary: AuxiliaryOutputs | None = None
) -> Export:
    """Export only the standardization and the net, whose inputs `description` defines."""
    if getattr(tagger.task, "flat_in", ()):
        raise InputError("working points that are flat in a column need the jets; omit `net_only`")
    leaves, structure = jax.tree.flatten_with_path(tagger.features(build_jets(jets)))
    features = {
        jax.tree_util.keystr(path, simple=True, separator="_") or "features": np.asarray(values)
        for path, values in leaves
    }

    def compute_outputs(arrays: Arrays) -> dict[str, Any]:
        inputs = PrecomputedFeatures(jax.tree.unflatten(structure, (features | arrays).values()))
        return _name_outputs(tagger, tagger.task.logit(tagger.model(inputs)), auxiliary, inputs)

    inputs = select_used_arrays(compute_outputs, features)
    axes = dict(zip(features, infer_output_axes(tagger.features, jets), strict=True))
    exported = _export_and_verify(
        tagger,
        compute_outputs,
        inputs,
        declare_shapes(inputs, axes),
        _compute_expected_outputs(tagger, jets, auxiliary),
        f"Inputs, unscaled: {description}",
    )
    return exported._replace(inputs=jets | exported.inputs)


def _name_outputs(
    tagger: TrainedTagger, logits: Any, auxiliary: AuxiliaryOutputs | None, inputs: Any
) -> dict[str, Any]:
    """Return the model's outputs in order, as float32. The first is what `tagger` returns."""
    outputs = {"prediction": logits}
    if tagger.classes:
        outputs = {"score": tagger.task.predict(logits), "logit": logits}
        outputs |= tagger.task.apply_working_points(logits)
    if auxiliary:
        outputs |= auxiliary(inputs)
    return {name: values.astype(np.float32) for name, values in outputs.items()}


def _compute_expected_outputs(
    tagger: TrainedTagger, arrays: Arrays, auxiliary: AuxiliaryOutputs | None
) -> Arrays:
    jets = build_jets(arrays)
    outputs = _name_outputs(tagger, tagger.logit(jets), auxiliary, jets)
    return {name: np.asarray(values) for name, values in outputs.items()}


def _export_and_verify(
    tagger: TrainedTagger,
    compute_outputs: Callable[[Any], dict[str, Any]],
    inputs: Arrays,
    shapes: dict[str, Any],
    expected: Arrays,
    description: str,
) -> Export:
    """Convert `compute_outputs` to a model of float32 tensors, the only type that CMSSW passes."""
    from jetjax.exporters.onnx_ops.translation import convert_to_onnx

    def compute_from_floats(arrays: dict[str, Any]) -> dict[str, Any]:
        return compute_outputs({name: x.astype(shapes[name].dtype) for name, x in arrays.items()})

    if duplicates := inputs.keys() & expected.keys():
        raise InputError(f"an input cannot be named {min(duplicates)!r}, which is an output")
    float_inputs = {name: _convert_exactly(name, values) for name, values in inputs.items()}
    float_shapes = {name: jax.ShapeDtypeStruct(x.shape, np.float32) for name, x in shapes.items()}
    try:
        model = convert_to_onnx(make_positional(compute_from_floats, shapes), float_shapes)
        model.producer_name = "jetjax"
        model.doc_string = f"{_describe_output(tagger)}, for {tagger.domain}. {description}"
        content = model.SerializeToString()
        actual = dict(zip(expected, _run_model(content, float_inputs), strict=True))
    except Exception as error:  # user code on symbolic shapes, and onnxruntime, raise many types
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise InputError(f"ONNX cannot express this tagger; export it as .jax ({cause})") from error
    # The logit, and the working points that cut on it, are verified through the score.
    derived_names = {"logit", *tagger.task.apply_working_points(expected.get("logit"))}
    for name in (x for x in expected if x not in derived_names):
        # An auxiliary output is NaN for a constituent that the features truncate.
        is_truncated = np.isnan(expected[name]) & np.isnan(actual[name]) & (expected[name].ndim > 1)
        is_truncated &= name != "score"
        reference, values = (np.where(is_truncated, 0, x[name]) for x in (expected, actual))
        scale = 1 if name == "score" else abs(reference).max() or 1
        max_error = abs(values - reference).max() / scale
        if not max_error <= _TOLERANCE:
            raise InputError(
                f"the ONNX model's {name} differs from the tagger's by {max_error:.1g}, above the "
                f"tolerance of {_TOLERANCE}; export it as .jax"
            )
    return Export(content, float_inputs, expected)


def _convert_exactly(name: str, values: np.ndarray) -> np.ndarray:
    """Convert an example input to float32, or raise `InputError` if that may round an integer."""
    largest = abs(values.astype(float)).max(initial=0)
    if values.dtype.kind in "iu" and largest > _MAX_EXACT_INTEGER:
        raise InputError(
            f"the input {name} has the integer {largest:.0f}, but ONNX inputs are float32, which "
            f"is exact only up to {_MAX_EXACT_INTEGER}; export it as .jax"
        )
    return values.astype(np.float32)


def _run_model(content: bytes, inputs: Arrays) -> list[np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Its optimizer warns of each node that it cannot fold, and errors are raised anyway.
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(content, options).run(None, inputs)


def _describe_output(tagger: TrainedTagger) -> str:
    names = tagger.classes[1:] if len(tagger.classes) == 2 else tagger.classes
    return f"The probability of {', '.join(names)}" if names else "The regression's prediction"
