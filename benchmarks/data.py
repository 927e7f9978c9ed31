"""Conversion of NanoAOD files, features of Awkward arrays, and the peak memory of `convert`."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import awkward as ak
import h5py
import numpy as np
import pyarrow.parquet as pq
import uproot
import vector

import jetjax
from benchmarks.harness import (
    WORK_DIRECTORY,
    load_top_jets,
    make_memory_row,
    make_row,
    register_case,
    time_best,
)
from jetjax import features

EVENT_COUNT = 20_000
# CMS writes NanoAOD with LZMA. Skims often use something faster.
COMPRESSIONS = {"lzma": uproot.LZMA(4), "zlib": uproot.ZLIB(1), "zstd": uproot.ZSTD(3)}
JET_COLUMN_COUNT = 60


def make_candidates(count):
    """Return lists of pT, eta, phi and mass, randomised per jet so that they do not compress."""
    rng = np.random.default_rng(0)
    lists = vector.Array(load_top_jets(count).jets.to_awkward()[["px", "py", "pz", "E"]])
    pt, eta = lists.pt * rng.uniform(0.8, 1.2, count), lists.eta + rng.uniform(-1, 1, count)
    phi = (lists.phi + rng.uniform(0, 2 * np.pi, count)) % (2 * np.pi) - np.pi
    columns = {"pt": pt, "eta": eta, "phi": phi, "mass": 0.14 * (lists.px > 0)}
    return ak.values_astype(ak.zip(columns), np.float32)


def write_pfnano_file(compression):
    """Write two jets per event, with shuffled candidates and NanoAOD's 10-bit mantissas."""
    path = WORK_DIRECTORY / f"pfnano_{EVENT_COUNT}_{compression}.root"
    if path.exists():
        return path
    rng = np.random.default_rng(1)
    jets = ak.unflatten(make_candidates(2 * EVENT_COUNT), 2)

    def make_column(values, like):
        rounded = values.astype(np.float32).view(np.uint32) >> 13 << 13
        return ak.unflatten(rounded.view(np.float32), ak.num(like))

    candidates = ak.flatten(jets, axis=2)
    count = ak.count(candidates.pt)
    order = ak.argsort(-candidates.pt)
    fields = {
        x: make_column(ak.flatten(candidates[order][x]).to_numpy(), candidates)
        for x in candidates.fields
    }
    fields |= {
        x: make_column(rng.exponential(0.01, count), candidates)
        for x in ("d0", "d0Err", "dz", "dzErr")
    }
    fields["puppiWeight"] = make_column(np.minimum(rng.uniform(0.3, 3, count), 1), candidates)
    fields["charge"] = ak.values_astype(fields["mass"] > 0, np.int32)
    fields["pdgId"] = ak.values_astype(22 + 189 * fields["charge"], np.int32)
    jet_index = ak.flatten(ak.broadcast_arrays(ak.local_index(jets, axis=1), jets.pt)[0], axis=2)
    link = ak.values_astype(
        ak.zip({"jetIdx": jet_index, "pFCandsIdx": ak.argsort(order)}), np.int32
    )
    weights = ak.unflatten(
        fields["puppiWeight"][link.pFCandsIdx], ak.ravel(ak.num(jets, 2)), axis=1
    )
    totals = ak.flatten(ak.sum(vector.Array(jets) * weights, axis=2))
    values = {x: getattr(totals, x).to_numpy() for x in ("pt", "eta", "phi", "mass")}
    values["rawFactor"] = np.zeros(2 * EVENT_COUNT)
    values |= {
        f"column{n}": rng.random(2 * EVENT_COUNT) for n in range(len(values), JET_COLUMN_COUNT)
    }
    jet_columns = {name: make_column(x, jets) for name, x in values.items()}
    jet_columns["nConstituents"] = ak.values_astype(ak.num(jets, axis=2), np.int32)
    branches = {
        "PFCands": ak.zip(fields),
        "FatJetPFCands": link,
        "FatJet": ak.zip(jet_columns),
        "run": np.ones(EVENT_COUNT, np.uint32),
        "luminosityBlock": np.arange(EVENT_COUNT, dtype=np.uint32) // 100,
        "event": np.arange(EVENT_COUNT, dtype=np.uint64),
        "genWeight": np.ones(EVENT_COUNT, np.float32),
    }
    with uproot.recreate(path, compression=COMPRESSIONS[compression]) as file:
        tree = file.mktree("Events", {k: ak.Array(x).type.content for k, x in branches.items()})
        for start in range(0, EVENT_COUNT, 1000):
            tree.extend({name: x[start : start + 1000] for name, x in branches.items()})
    return path


def convert_with_uproot(path, out):
    """Write the columns of a store with uproot and Awkward, as an analysis typically would."""
    branch_patterns = ["PFCands_*", "FatJet*", "run", "luminosityBlock", "event", "genWeight"]
    for number, events in enumerate(uproot.iterate({path: "Events"}, filter_name=branch_patterns)):
        candidates, link, jets = (
            ak.zip({x[len(name) :]: events[x] for x in events.fields if x.startswith(name)})
            for name in ("PFCands_", "FatJetPFCands_", "FatJet_")
        )
        link = link[ak.argsort(link.jetIdx, stable=True)]
        constituents = ak.unflatten(
            ak.flatten(candidates[link.pFCandsIdx]), ak.flatten(ak.run_lengths(link.jetIdx))
        )
        puppi = constituents.puppiWeight
        p4 = vector.zip(
            {
                "pt": constituents.pt * puppi,
                "eta": constituents.eta,
                "phi": constituents.phi,
                "mass": constituents.mass * puppi,
            }
        )
        table = {f"part_{x}": getattr(p4, x) for x in ("px", "py", "pz", "energy")}
        table |= {f"part_{x}": constituents[x] for x in ("charge", "pdgId", "puppiWeight")}
        for name in ("d0", "d0Err", "dz", "dzErr"):
            scale = -10 if name == "d0" else 10
            table[f"part_{name}"] = ak.where(constituents.d0Err >= 0, scale * constituents[name], 0)
        total = vector.zip(
            {x: ak.sum(table[f"part_{x}"], axis=1) for x in ("px", "py", "pz", "energy")}
        )
        table |= {f"jet_{x}": getattr(total, x) for x in ("pt", "eta", "phi", "energy", "mass")}
        table |= {f"FatJet_{x}": ak.flatten(jets[x]) for x in jets.fields}
        for name in branch_patterns[2:]:
            table[name] = ak.flatten(ak.broadcast_arrays(events[name], jets.pt)[0])
        ak.to_parquet(ak.zip(table, depth_limit=1), out / f"{number}.parquet")


def call_in_temporary_directory(function):
    with tempfile.TemporaryDirectory() as directory:
        function(Path(directory))


def make_nanoaod_row(compression, cores_label):
    path = write_pfnano_file(compression)
    seconds = time_best(
        lambda: call_in_temporary_directory(
            lambda x: jetjax.convert(path, x / "store", jets="FatJet")
        )
    )
    peer_seconds = time_best(
        lambda: call_in_temporary_directory(lambda x: convert_with_uproot(path, x))
    )
    work = f"convert --jets FatJet, {compression}, {cores_label}"
    return make_row(work, seconds, "uproot and awkward", peer_seconds, "event", EVENT_COUNT)


@register_case("own_jets", *COMPRESSIONS)
def time_nanoaod_conversion(compression):
    yield make_nanoaod_row(compression, "one core")


@register_case("own_jets_in_parallel", *COMPRESSIONS, core_count=2)
def time_parallel_nanoaod_conversion(compression):
    yield make_nanoaod_row(compression, "two cores")


@register_case("nested")
def time_nested_arrays():
    lists = make_candidates(20_000)
    sample, events = jetjax.Sample(jetjax.Jets.from_awkward(lists)), ak.unflatten(lists, 2)
    functions = {
        "tau21": lambda jets: features.nsubjettiness_ratio(jets, 2),
        "the 8-body basis": lambda jets: features.nbody_basis(jets, 8),
    }
    for name, function in functions.items():
        seconds = time_best(partial(jetjax.compute, function, events))
        peer_seconds = time_best(partial(jetjax.compute, function, sample))
        yield make_row(
            f"{name} of nested arrays", seconds, "the same on a sample", peer_seconds, count=20_000
        )


def write_jets_file(path, count):
    """Write `count` jets, a thousand at a time, in the format of the path's suffix."""
    p4 = load_top_jets(1000).padded(200).p4
    lists = jetjax.Jets.from_p4(p4).to_awkward()
    constituents = {
        f"part_{x}": lists[y]
        for x, y in zip(("px", "py", "pz", "energy"), lists.fields, strict=True)
    }
    flat_columns = {
        f"{x}_{n}": p4[:, n, k] for n in range(200) for k, x in enumerate(("PX", "PY", "PZ", "E"))
    }
    copies = count // 1000
    if path.suffix == ".npz":
        np.savez(path, p4=np.tile(p4, (copies, 1, 1)))
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(
                {name: np.tile(p4[..., k], (copies, 1)) for k, name in enumerate(constituents)}
            )
    elif path.suffix == ".parquet":
        table = ak.to_arrow_table(ak.zip(constituents, depth_limit=1), extensionarray=False)
        pq.write_table(table.take(np.arange(count) % 1000), path, row_group_size=count)
    elif path.suffix == ".root":
        with uproot.recreate(path) as file:
            tree = file.mktree("tree", {name: x.type.content for name, x in constituents.items()})
            for _ in range(copies):
                tree.extend(constituents)
    else:
        rows = "".join(",".join(f"{x:g}" for x in jet) + "\n" for jet in p4.reshape(1000, -1))
        path.write_text(",".join(flat_columns) + "\n" + rows * copies)


# On Linux a child inherits its parent's `ru_maxrss`, whereas VmHWM starts from zero.
PEAK_MEMORY_SCRIPT = """import re, sys, jetjax
jetjax.convert(*sys.argv[1:])
status = open("/proc/self/status").read()
print(re.search(r"VmHWM:\\s+(\\d+)", status)[1])
"""


@register_case("convert_memory", "npz", "h5", "parquet", "root", "csv", is_slow=True)
def measure_conversion_memory(suffix):
    for count in (30_000, 300_000):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, f"jets.{suffix}")
            write_jets_file(path, count)
            command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, path, Path(directory, "store")]
            kilobytes = int(subprocess.check_output(command))
        yield make_memory_row(f"convert, {count:,} jets in .{suffix}", kilobytes // 1024)
