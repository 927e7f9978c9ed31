"""The established implementations of the same features. Each gets the jets in its own format."""

import ctypes
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import awkward as ak
import fastjet
import numpy as np

from benchmarks.harness import WORK_DIRECTORY
from jetjax import kinematics


def convert_to_awkward(jets):
    return ak.to_packed(ak.values_astype(jets.to_awkward()[["px", "py", "pz", "E"]], float))


def import_energyflow():
    # EnergyFlow imports this module, which is unused here and fails with NumPy 2.
    sys.modules.setdefault("wasserstein", MagicMock())
    import energyflow

    return energyflow


def make_python_peers(jets):
    """Map each feature to its peer's name, and a function that runs the peer on `jets`."""
    lists = convert_to_awkward(jets)

    def cluster_jets(algorithm=fastjet.cambridge_algorithm):
        return fastjet.ClusterSequence(lists, fastjet.JetDefinition(algorithm, 999.0))

    def compute_basis():
        clustered = cluster_jets(fastjet.kt_algorithm)
        for beta, last in ((0.5, 6), (1.0, 7), (2.0, 7)):
            clustered.njettiness("UnnormalizedMeasure", "KT_Axes", list(range(1, last + 1)), beta)

    def compute_tau21():
        taus = cluster_jets(fastjet.kt_algorithm).njettiness(
            "UnnormalizedMeasure", "KT_Axes", [1, 2]
        )
        return taus[:, 1] / taus[:, 0]

    def compute_efps():
        efp_set = import_energyflow().EFPSet("d<=4", measure="hadr", beta=1, coords="epxpypz")
        return efp_set.batch_compute(with_energy_first, n_jobs=1)

    def compute_images():
        pixelate = import_energyflow().utils.pixelate
        for jet in image_inputs:
            pixelate(jet, npix=37, img_width=1.6)

    def make_correlator_peer(name):
        return "fastjet", lambda: cluster_jets().exclusive_jets_energy_correlator(1, func=name)

    d_phi = kinematics.delta_phi(kinematics.phi(jets.p4), jets.phi[:, None])
    columns = [kinematics.pt(jets.p4), kinematics.eta(jets.p4), d_phi, jets.charge]
    image_inputs = remove_padding(np.stack(columns, -1), jets)
    with_energy_first = remove_padding(np.roll(jets.p4, 1, axis=-1), jets)
    return {
        "tau21": ("fastjet njettiness", compute_tau21),
        "8-body basis": ("fastjet njettiness", compute_basis),
        "kT clustering": ("fastjet", lambda: cluster_jets(fastjet.kt_algorithm)),
        "37 x 37 image": ("EnergyFlow pixelate", compute_images),
        "soft drop": (
            "fastjet",
            lambda: cluster_jets().exclusive_jets_softdrop_grooming(1, 0, 0.2),
        ),
        "Lund declusterings": (
            "fastjet",
            lambda: cluster_jets().exclusive_jets_lund_declusterings(1),
        ),
        "e2": ("fastjet", lambda: cluster_jets().exclusive_jets_energy_correlator(1, 1, 2, 1)),
        "C2": make_correlator_peer("c2"),
        "D2": make_correlator_peer("d2"),
        "N2": make_correlator_peer("n2"),
        "EFPs to degree 4": ("EnergyFlow", compute_efps),
    }


def load_cpp_peer(jets):
    """Compile fastjet_peer.cpp with the wheel's FastJet, and give it `jets`; once per process."""
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    package_directory = Path(fastjet.__file__).parent
    peer_library = WORK_DIRECTORY.resolve() / "fastjet_peer.so"
    (library,) = package_directory.glob("lib*/libfastjet.so")
    source = Path(__file__).with_name("fastjet_peer.cpp")
    flags = "-O3", "-march=native", "-shared", "-fPIC", f"-Wl,-rpath,{library.parent}"
    command = ["c++", *flags, f"-I{package_directory}/include", source, library, "-o", peer_library]
    subprocess.run(command, check=True)
    peer = ctypes.CDLL(peer_library)
    for p4 in remove_padding(jets.p4, jets):
        peer.add_jet(p4.ctypes, len(p4))
    return peer


def make_cpp_peers(jets):
    """Like `make_python_peers`, in C++. The basis is not normalised."""
    peer = load_cpp_peer(jets)

    def compute_taus(max_order):
        out = np.zeros((len(jets), 3 * max_order))
        peer.compute_taus(max_order, out.ctypes)
        return out

    return {
        "tau21": ("a C++ loop on one FastJet clustering", partial(compute_taus, 2)),
        "8-body basis": ("a C++ loop on one FastJet clustering", partial(compute_taus, 7)),
        "kT clustering": ("FastJet in C++", partial(compute_taus, 0)),
    }


def remove_padding(values, jets):
    return [x[mask].astype(float) for x, mask in zip(values, jets.mask, strict=True)]
