"""tau21, the soft-drop mass and D2 in a coffea processor, with jetjax and with `fastjet`.

Each measurement is a process of its own, in an environment that has coffea.
"""

import importlib.util
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import awkward as ak
import numpy as np

import jetjax
from benchmarks.data import EVENT_COUNT, write_pfnano_file
from benchmarks.harness import make_memory_row, make_row, register_case
from jetjax import features

EVENTS_PER_CHUNK = 10_000
MAX_CHUNKS = {"jetjax": None, "fastjet": 1}  # the time of fastjet is scaled to the whole file
COMPARED_JET_COUNT = 500  # of each chunk


def compute_features(jets):
    return {
        "tau21": features.nsubjettiness_ratio(jets, 2),
        "mass": features.soft_drop(jets, z_cut=0.1, beta=0.0).mass,
        "d2": features.d2(jets),
    }


def select_compared_values(columns):
    return {name: ak.ravel(x)[:COMPARED_JET_COUNT].to_list() for name, x in columns.items()}


def process_with_jetjax(events):
    return select_compared_values(jetjax.compute(compute_features, events.FatJet))


def process_with_fastjet(events):
    import fastjet

    candidates = ak.flatten(events.FatJet.constituents.pf)
    weights = candidates.puppiWeight
    momenta = {x: getattr(candidates, x) * weights for x in ("px", "py", "pz", "E")}
    lists = ak.drop_none(ak.zip(momenta))
    clustered = fastjet.ClusterSequence(
        lists, fastjet.JetDefinition(fastjet.cambridge_algorithm, 999.0)
    )
    taus = clustered.njettiness("UnnormalizedMeasure", "KT_Axes", [1, 2])
    return select_compared_values(
        {
            "tau21": taus[:, 1] / taus[:, 0],
            "mass": clustered.exclusive_jets_softdrop_grooming(1, 0.0, 0.1).msoftdrop,
            "d2": clustered.exclusive_jets_energy_correlator(1, func="d2"),
        }
    )


PROCESSORS = {"jetjax": process_with_jetjax, "fastjet": process_with_fastjet}


def run_processor(name, path, *file_counts):
    """Process each number of copies of the file in turn, and print the measurements as JSON."""
    from coffea import nanoevents, processor

    nanoevents.PFNanoAODSchema.warn_missing_crossrefs = False
    executor = processor.IterativeExecutor(status=False)
    options = {"chunksize": EVENTS_PER_CHUNK, "maxchunks": MAX_CHUNKS[name]}
    runner = processor.Runner(executor, schema=nanoevents.PFNanoAODSchema, **options)
    measurements = []
    for file_count in map(int, file_counts):
        with tempfile.TemporaryDirectory() as directory:
            copies = [Path(directory, f"{index}.root") for index in range(file_count)]
            for copy in copies:
                copy.symlink_to(Path(path).resolve())
            start = time.process_time()
            values = runner({"top": list(map(str, copies))}, PROCESSORS[name], treename="Events")
        seconds = time.process_time() - start
        kilobytes = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
        measurements.append({"seconds": seconds, "megabytes": kilobytes // 1024, "values": values})
    print("\n" + json.dumps(measurements))


def measure_processor(*arguments):
    has_coffea = importlib.util.find_spec("coffea")
    python = sys.executable if has_coffea else Path(sys.prefix, "coffea/bin/python")  # see Makefile
    command = [python, "-m", __spec__.name, *map(str, arguments)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


@register_case("coffea")
def time_coffea_processor():
    """Time whole runs, reading included, on a file with CMS's compression."""
    path = write_pfnano_file("lzma")
    cold, warm, large = measure_processor("jetjax", path, 1, 1, 10)
    (peer,) = measure_processor("fastjet", path, 1)
    for name, expected in peer["values"].items():
        atol = 0.05 if name == "mass" else 0  # GeV: the rounding of float32 momenta
        is_close = np.isclose(warm["values"][name][: len(expected)], expected, rtol=1e-3, atol=atol)
        assert is_close.mean() > 0.99, f"fastjet's {name} differs for {(~is_close).sum()} jets"
    work = "tau21, soft-drop mass and D2 in a coffea processor"
    peer_seconds = peer["seconds"] * EVENT_COUNT / (EVENTS_PER_CHUNK * MAX_CHUNKS["fastjet"])
    row = make_row(
        work, warm["seconds"], "fastjet", peer_seconds, "event", EVENT_COUNT, cold["seconds"]
    )
    yield row | {"megabytes": warm["megabytes"]}
    for count, measurement in {EVENT_COUNT: warm, 10 * EVENT_COUNT: large}.items():
        yield make_memory_row(f"coffea processor, {count:,} events", measurement["megabytes"])


if __name__ == "__main__":
    run_processor(*sys.argv[1:])
