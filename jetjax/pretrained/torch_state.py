"""A reader for PyTorch state dicts that needs no PyTorch and executes nothing from the file."""

import pickle
import zipfile
from collections import OrderedDict
from functools import cache
from math import prod
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from jetjax.errors import InputError
from jetjax.io.formats import detect_format, wrap_decode_errors

MAX_BYTES = 2**30  # 100 times the size of the Particle Transformer

_STORAGE_DTYPES: dict[str, Any] = {
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
}
_HINT = "save the weights with torch.save(model.state_dict(), FILE)"


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """Return the tensors of a file that `torch.save` wrote, by name."""
    if detect_format(path) != "npz":  # any zip file is detected as npz
        raise InputError(f"is not a zip file, the format of PyTorch 1.6 and later; {_HINT}")
    with wrap_decode_errors("a PyTorch file"), zipfile.ZipFile(path) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()))
        pickle_names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if len(pickle_names) != 1:
            raise InputError(f"is a zip file, but not PyTorch's; {_HINT}")
        prefix = pickle_names[0].removesuffix("data.pkl")
        byte_order_name = f"{prefix}byteorder"
        if byte_order_name in archive.namelist() and archive.read(byte_order_name) != b"little":
            raise InputError("is big-endian; save it again on a little-endian machine")
        with archive.open(pickle_names[0]) as file:
            state = _RestrictedUnpickler(file, archive, prefix).load()
    if not isinstance(state, dict) or not state:
        raise InputError(f"holds no state dict; {_HINT}")
    for name, value in state.items():
        if not isinstance(name, str) or not isinstance(value, np.ndarray):
            raise InputError(f"its entry {name!r} is not a tensor; {_HINT}")
    _check_size(sum(value.nbytes for value in state.values()))
    return dict(state)


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise InputError(f"holds {byte_count:,} bytes, but the limit is {MAX_BYTES:,}")


class _RestrictedUnpickler(pickle.Unpickler):
    """Allows only the globals that a state dict needs, and substitutes its own for each."""

    def __init__(self, file: IO[bytes], archive: zipfile.ZipFile, prefix: str) -> None:
        super().__init__(file)
        self._read_storage = cache(lambda key: archive.read(f"{prefix}data/{key}"))

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on the result, so return only fresh or immutable objects.
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: OrderedDict()
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _rebuild_tensor(*arguments[:4])
        if module == "torch" and name in _STORAGE_DTYPES:
            return name
        raise InputError(f"refers to {f'{module}.{name}'!r}, which is not allowed; {_HINT}")

    def persistent_load(self, pid: Any) -> np.ndarray:
        _, storage_type, key, *_ = pid
        return np.frombuffer(self._read_storage(key), _STORAGE_DTYPES[storage_type])


def _rebuild_tensor(storage: np.ndarray, offset: int, shape: tuple, strides: tuple) -> np.ndarray:
    """Return a view, with `offset` and `strides` in elements. NumPy checks that it is in bounds."""
    if prod(shape) > storage.size:
        raise ValueError(f"a tensor of shape {shape} exceeds its storage of {storage.size} values")
    byte_offset = offset * storage.itemsize
    byte_strides = [stride * storage.itemsize for stride in strides]
    return np.ndarray(shape, storage.dtype, storage.view(np.uint8), byte_offset, byte_strides)
