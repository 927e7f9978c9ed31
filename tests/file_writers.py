"""Writers of input files for tests."""

import awkward as ak
import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import uproot


def write_tree(path, columns, name="tree", rows=500, compression=None, is_rntuple=False):
    """Write a TTree with one basket, or an RNTuple with one cluster, per `rows` entries."""
    columns = {key: ak.Array(values) for key, values in columns.items()}
    types = {key: values.type.content for key, values in columns.items()}
    with path.open("w+b") as raw, uproot.recreate(raw, compression=compression) as file:
        tree = (file.mkrntuple if is_rntuple else file.mktree)(name, types)
        for start in range(0, len(next(iter(columns.values()))), rows):
            tree.extend({key: values[start : start + rows] for key, values in columns.items()})
    return path


def write_arrays(path, arrays):
    """Write in the format of the path's suffix, where ".pandas" means `DataFrame.to_hdf`."""
    if path.suffix == ".root":
        write_tree(path, arrays, compression=uproot.LZ4(1))
    elif path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    elif path.suffix == ".pandas":
        pd.DataFrame(arrays).to_hdf(path, key="df", mode="w")
    elif path.suffix == ".csv":
        pd.DataFrame(arrays).to_csv(path, index=False)
    elif all(isinstance(x, np.ndarray) and x.ndim == 1 for x in arrays.values()):
        pd.DataFrame(arrays).rename(columns=str).to_parquet(path)
    else:
        packed = ak.to_packed(ak.Array(arrays))
        pq.write_table(ak.to_arrow_table(packed, extensionarray=False), path)
    return path


def format_hepmc3_event(particles, weights=None):
    """Return one HepMC3 event, of particles (PDG code, px, py, pz, status) and named weights."""
    lines = ["HepMC::Version 3.02.06", "HepMC::Asciiv3-START_EVENT_LISTING"]
    lines += ["W " + r"\|".join(weights)] if weights else []
    lines += [f"E 7 1 {len(particles) + 1}", "U GEV MM"]
    lines += ["W " + " ".join(map(str, weights.values()))] if weights else []
    lines += ["P 1 0 2212 0 0 6500 6500 0 4"]
    for number, (code, *momentum, status) in enumerate(particles, start=2):
        p4 = " ".join(map(str, [*momentum, np.linalg.norm(momentum)]))
        lines += [f"P {number} 1 {code} {p4} 0 {status}"]
    return "\n".join([*lines, "HepMC::Asciiv3-END_EVENT_LISTING", ""]).encode()
