"""A reader for the Keras weights of the 2PCNN, as published with arXiv:1911.02020."""

from pathlib import Path

import h5py
import numpy as np

from jetjax.errors import InputError
from jetjax.io.formats import detect_format, wrap_decode_errors

# Keras's layer names depend on how many layers the session created, so arrays are matched by shape.
_NAMES_BY_SHAPE = {
    (64, 6, 12): "w1",
    (64, 12): "b1",
    (64, 12, 1): "w2",
    (64, 1): "b2",
    (3, 6): "jet_kernel",
    (6,): "jet_bias",
    (262, 128): "hidden_kernel",
    (128,): "hidden_bias",
    (128, 2): "output_kernel",
    (2,): "output_bias",
}


def read_weights(path: Path) -> dict[str, np.ndarray]:
    """Return the ten float32 arrays of a Keras HDF5 file, by name."""
    if detect_format(path) != "hdf5":
        raise InputError("is not an HDF5 file of Keras weights")
    with wrap_decode_errors("HDF5"), h5py.File(path, "r", locking=False) as file:
        group = file.get("model_weights", file)
        names: list[str] = []
        group.visit(names.append)
        datasets = [group[name] for name in names if isinstance(group[name], h5py.Dataset)]
        if sorted(x.shape for x in datasets) != sorted(_NAMES_BY_SHAPE):
            raise InputError("does not hold the ten arrays of the published energy-flow 2PCNN")
        weights = {_NAMES_BY_SHAPE[x.shape]: x[...].astype(np.float32) for x in datasets}
    for name, values in weights.items():
        if not np.isfinite(values).all():
            raise InputError(f"{name} holds a weight that is not finite")
    return weights
