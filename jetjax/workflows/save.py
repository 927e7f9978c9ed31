"""`save`: write a sample as a store."""

from pathlib import Path

from jetjax._runtime.files import PathLike, create_atomically, get_versions
from jetjax.data.sample import Sample
from jetjax.errors import InputError
from jetjax.io import store


def save(sample: Sample, out: PathLike, label: str | None = None) -> Path:
    """Write jets as a store, in their order.

    Args:
        sample: the jets, with their labels, weights and per-jet columns.
        out: the store's directory, which must be new or empty.
        label: the class name of all the jets, if `sample` has no labels.

    Returns:
        The path of the store, which `load` opens.
    """
    if not len(sample):
        raise InputError(f"{sample.name}: holds no jets")
    if label and sample.labels is None:
        sample = sample.replace(classes=[label])
    origin = {"label": label, "sample": sample.name}
    with create_atomically(Path(out)) as directory:
        shards = sample.iterate_slices(store.SHARD_JETS)
        store.write_store(directory, shards, origin, get_versions(), {"jets": len(sample)})
    return Path(out)
