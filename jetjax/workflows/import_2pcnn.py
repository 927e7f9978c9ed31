"""`import_2pcnn`: convert the weights published with arXiv:1911.02020 to a run."""

from pathlib import Path

from jetjax._runtime.files import PathLike, identify_file
from jetjax.errors import prefix_errors
from jetjax.inputs.labelling import log_signal
from jetjax.pretrained.two_particle_weights import read_weights
from jetjax.runs.record import FORMAT_VERSION, Record
from jetjax.runs.run import Run
from jetjax.runs.writing import write_imported_run
from jetjax.taggers import named_tagger
from jetjax.taggers.domain import Domain
from jetjax.taggers.model import Model
from jetjax.taggers.trained import TrainedTagger

_RADIUS = 0.8


def import_2pcnn(weights: PathLike, out: PathLike) -> Run:
    """Convert a Keras weight file of the energy-flow 2PCNN to a run.

    These weights depend on FastJet's constituent order. The run's tagger reconstructs that order,
    so its scores are independent of the input order.

    Args:
        weights: the authors' `.h5` file.
        out: the run directory.

    Returns:
        The imported run.
    """
    weights, out = Path(weights), Path(out)
    with prefix_errors(weights):
        arrays = read_weights(weights)
    tagger = named_tagger("2pcnn", order="fastjet")
    weights_hash = identify_file(weights)["sha256"]
    record = Record(FORMAT_VERSION, tagger.name, tagger.options, _RADIUS, data=weights_hash)
    model = Model.create_abstract(tagger)
    checkpoint = {f"net-branches-flow-{name}": arrays[name] for name in ("w1", "b1", "w2", "b2")}
    for parameter in ("kernel", "bias"):
        checkpoint[f"net-jet-{parameter}"] = arrays[f"jet_{parameter}"]
        checkpoint[f"net-head-layers-0-{parameter}"] = arrays[f"hidden_{parameter}"]
        # The signal is output 0 in the Keras model, and output 1 here.
        checkpoint[f"net-head-layers-1-{parameter}"] = arrays[f"output_{parameter}"][..., ::-1]
    with prefix_errors(weights):
        model.load_weights(checkpoint)
    log_signal(record.task)
    return write_imported_run(out, record, TrainedTagger(model, Domain(_RADIUS)), weights.name)
