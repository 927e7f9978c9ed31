"""Locating a net's head and output layer, in order to resize the outputs or train only the head.

A net's head is its `head` attribute, or else the last of its `layers`. It must be applied last.
"""

from typing import Any

from flax import nnx

from jetjax.nets.dense import DenseNet

ModulePath = tuple[str | int, ...]  # attribute names and list indices


def find_head_path(net: Any) -> ModulePath:
    """Return the path from `net` to its head; empty if it has none."""
    if isinstance(getattr(net, "head", None), nnx.Module):
        return ("head",)
    if isinstance(net, DenseNet | nnx.Sequential) and isinstance(net.layers[-1], nnx.Module):
        return ("layers", len(net.layers) - 1)
    return ()


def find_output_layer_path(net: Any) -> ModulePath | None:
    """Return the path through nested heads to the final `nnx.Linear`; None if there is none."""
    path = find_head_path(net)
    if not path:
        return () if isinstance(net, nnx.Linear) else None
    inner_path = find_output_layer_path(get_submodule(net, path))
    return None if inner_path is None else path + inner_path


def get_submodule(net: Any, path: ModulePath) -> Any:
    """Return the submodule of `net` at `path`."""
    for key in path:
        net = net[key] if isinstance(key, int) else getattr(net, key)
    return net


def replace_submodule(net: Any, path: ModulePath, submodule: Any) -> Any:
    """Replace the submodule at `path` in place, and return the root module."""
    if not path:
        return submodule
    parent = get_submodule(net, path[:-1])
    key = path[-1]
    if isinstance(key, int):
        parent[key] = submodule
    else:
        setattr(parent, key, submodule)
    return net


def resize_output_layer(net: Any, output_count: int, rngs: nnx.Rngs) -> Any:
    """Give `net` a new output layer of `output_count` units, if it has the default of two."""
    path = find_output_layer_path(net)
    if path is None:
        return net
    layer = get_submodule(net, path)
    if layer.out_features != 2 or output_count == 2:
        return net
    return replace_submodule(net, path, nnx.Linear(layer.in_features, output_count, rngs=rngs))
