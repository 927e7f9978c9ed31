"""`export`: write a trained tagger as one file that runs without jetjax."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np

from jetjax._runtime.files import PathLike, check_output_is_new, create_atomically
from jetjax.data.checks import MAX_CONSTITUENTS
from jetjax.data.jets import Jets
from jetjax.errors import InputError, prefix_errors
from jetjax.exporters import onnx, stablehlo
from jetjax.exporters.inputs import (
    AuxiliaryOutputs,
    build_jets,
    make_example_arrays,
    select_used_arrays,
)
from jetjax.inputs.labelling import log_signal
from jetjax.runs.run import open_run
from jetjax.taggers import Tagger
from jetjax.taggers.auxiliary_heads import name_auxiliary_columns
from jetjax.taggers.model import PrecomputedFeatures
from jetjax.taggers.trained import TrainedTagger


@jax.enable_x64(False)
def export(
    run: PathLike,
    out: PathLike,
    *,
    net_only: bool = False,
    slots: int = 256,
    tagger: Tagger | str | None = None,
) -> Path:
    """Export a run's tagger, from four-momenta to scores.

    Args:
        run: a run directory, or the name of a published model.
        out: the output file. The suffix `.onnx` selects ONNX, and any other `jax.export`. A second
            file, `OUT.json`, contains a few synthetic jets and the expected outputs for them.
        net_only: for ONNX, take the features as inputs instead of the jets.
        slots: for `jax.export`, the padded length, which is the maximum constituent count.
            It also limits each collection.
        tagger: for a run of a custom tagger, that `Tagger` or the "MODULE:NAME" to import.

    Returns:
        The path of the exported file.
    """
    run, out = open_run(run, tagger), Path(out)
    examples_path = Path(f"{out}.json")
    is_onnx = out.suffix.lower() == ".onnx"
    for path in (out, examples_path):
        check_output_is_new(path)
    if not 1 <= slots <= MAX_CONSTITUENTS:
        raise InputError(f"`slots` must be from 1 to {MAX_CONSTITUENTS}, got {slots}")
    if net_only and not is_onnx:
        raise InputError(f"{out}: `net_only` requires the suffix .onnx")
    if is_onnx and not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("ONNX requires onnx and onnxruntime; install jetjax with its 'onnx' extra")
    trained = run.tagger
    with prefix_errors(run.folder):
        synthetic = make_example_arrays(trained.domain, run.probe)
        auxiliary = _get_auxiliary_outputs(trained, net_only)

        def compute_outputs(arrays: dict[str, Any]) -> Any:
            jets = build_jets(arrays)
            return trained.plain_logit(jets), auxiliary and auxiliary(jets)

        used = select_used_arrays(compute_outputs, synthetic)
        inputs = {"p4": synthetic["p4"]} | used
        if net_only:
            description = run.get_tagger_definition().inputs or "custom features"
            exported = onnx.export_net(trained, inputs, description, auxiliary)
        elif is_onnx:
            exported = onnx.export_tagger(trained, inputs, auxiliary)
        else:
            inputs = {name: x[:, :slots] if x.ndim > 1 else x for name, x in inputs.items()}
            outputs = jax.device_get(
                stablehlo.compute_outputs(trained, build_jets(inputs), auxiliary)
            )
            exported = onnx.Export(
                stablehlo.serialize_tagger(trained, inputs, slots, auxiliary), inputs, outputs
            )
    examples = {"inputs": exported.inputs, "outputs": exported.outputs}
    with (
        create_atomically(out) as temporary_model,
        create_atomically(examples_path) as temporary_examples,
    ):
        temporary_model.write_bytes(exported.content)
        temporary_examples.write_bytes(msgspec.json.encode(examples, enc_hook=np.ndarray.tolist))
    log_signal(run.task)
    return out


def _get_auxiliary_outputs(tagger: TrainedTagger, net_only: bool) -> AuxiliaryOutputs | None:
    """Return the function that computes the columns of any auxiliary targets."""

    def compute_columns(inputs: Any) -> dict[str, jax.Array]:
        if net_only and isinstance(inputs, Jets):  # the outputs follow the order of the features
            inputs = PrecomputedFeatures(tagger.features(inputs))
        with jax.default_matmul_precision("highest"):
            outputs = tagger.model(inputs, auxiliary=True).auxiliary
        return name_auxiliary_columns(tagger.auxiliary_targets, outputs, inputs)

    return compute_columns if tagger.auxiliary_targets else None
