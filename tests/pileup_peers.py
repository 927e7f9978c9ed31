"""Other programs' pile-up mitigation: fjcontrib's SoftKiller, and Delphes's PUPPI."""

import ctypes
import subprocess
from dataclasses import replace
from pathlib import Path

import fastjet
import numpy as np
import uproot

from jetjax import Jets, kinematics
from jetjax.simulation import delphes

SOFT_KILLER_SOURCE = """
#include <fastjet/contrib/SoftKiller.hh>
extern "C" void find_survivors(const double *p4, int count, double size, double y_max, bool *out) {
  std::vector<fastjet::PseudoJet> event, survivors;
  for (int i = 0; i < count; i++, p4 += 4) {
    event.emplace_back(p4[0], p4[1], p4[2], p4[3]);
    event.back().set_user_index(i);
  }
  double threshold;
  fastjet::contrib::SoftKiller(y_max, size).apply(event, survivors, threshold);
  for (auto &particle : survivors) out[particle.user_index()] = true;
}
"""

# Delphes installs no headers for PUPPI, so this declares the memory layout of its arguments.
PUPPI_SOURCE = """
#include <cstdio>
#include <vector>
struct RecoObj { float pt, eta, phi, m; int a[2]; float b[2]; int id; float c[7]; int charge; };
struct Metric { int id; bool use_charged, correct; int combination; double radius, pt_min, scale; };
struct AlgoObj { float eta[2], pt_min; double neutral_pt_min, a[4]; std::vector<Metric> metrics; };
struct PuppiContainer {
  PuppiContainer(bool, bool, double, std::vector<AlgoObj> &);
  void initialize(const std::vector<RecoObj> &);
  const std::vector<double> puppiWeights();
  double storage[128];
};
int main() {
  std::vector<AlgoObj> regions = {{{0, 2.5}, 0, PT, {}, {{5, true, true, 0, RADIUS, 0.1, 1}}},
                                  {{2.5, 10}, 0, PT, {}, {{5, false, true, 0, RADIUS, 0.5, 1}}}};
  std::vector<RecoObj> event;
  for (float row[5]; fread(row, sizeof row, 1, stdin);)
    event.push_back({row[0], row[1], row[2], 0, {}, {}, int(row[3]), {}, int(row[4])});
  PuppiContainer puppi(true, false, 0.05, regions);
  puppi.initialize(event);
  auto weights = puppi.puppiWeights();
  fwrite(weights.data(), sizeof(double), weights.size(), stdout);
}
"""

# One pile-up "collision" per event, no field and no smearing: PUPPI gets the provided particles.
PUPPI_CARD = """
set RandomSeed 1
set ExecutionPath {{Overlay Propagator Association Puppi Writer}}
module PileUpMerger Overlay {{
  set InputArray Delphes/stableParticles
  set ParticleOutputArray particles
  set VertexOutputArray vertices
  set PileUpFile pool.pileup
  set PileUpDistribution 2
  set MeanPileUp 1
  set VertexDistributionFormula {{1}}
}}
module ParticlePropagator Propagator {{
  set InputArray Overlay/particles
  set Bz 0
  set Radius 1
  set HalfLength 3
}}
module TrackPileUpSubtractor Association {{
  add InputArray Propagator/chargedHadrons tracks
  set VertexInputArray Overlay/vertices
  set ZVertexResolution {{0}}
}}
module RunPUPPI Puppi {{
  set TrackInputArray Propagator/chargedHadrons
  set NeutralInputArray Propagator/neutralParticles
  set PVInputArray Overlay/vertices
  set MinPuppiWeight 0.05
  set UseExp false
  add EtaMinBin 0 2.5
  add EtaMaxBin 2.5 10
  add PtMinBin 0 0
  add ConeSizeBin {radius} {radius}
  add RMSPtMinBin 0.1 0.5
  add RMSScaleFactorBin 1 1
  add NeutralMinEBin {neutral_pt_min} {neutral_pt_min}
  add NeutralPtSlope 0 0
  add UseCharged true false
  add ApplyLowPUCorr true true
  add MetricId 5 5
  add CombId 0 0
}}
module TreeWriter Writer {{
  add Branch Propagator/chargedHadrons Track GenParticle
  add Branch Propagator/neutralParticles Neutral GenParticle
  add Branch Puppi/puppiParticles Weighted GenParticle
}}
"""


def build_soft_killer(directory):
    """Return a function from an event's float64 momenta to the mask of fjcontrib's survivors."""
    package = Path(fastjet.__file__).parent
    libraries = [
        next(package.glob(f"lib*/libfastjet{x}.so")) for x in ("contribfragile", "tools", "")
    ]
    flags = "-shared", "-fPIC", f"-I{package}/include", "-o", "peer.so"
    flags += (f"-Wl,--no-as-needed,-rpath,{libraries[0].parent}",)
    (directory / "peer.cpp").write_text(SOFT_KILLER_SOURCE)
    subprocess.run(["c++", *flags, "peer.cpp", *libraries], cwd=directory, check=True)
    peer = ctypes.CDLL(directory / "peer.so")

    def find_survivors(p4, grid_size, max_rapidity):
        p4, survives = np.ascontiguousarray(p4, float), np.zeros(len(p4), bool)
        sizes = ctypes.c_double(grid_size), ctypes.c_double(max_rapidity)
        peer.find_survivors(p4.ctypes, len(p4), *sizes, survives.ctypes)
        return survives

    return find_survivors


def call_delphes_puppi(event, directory, radius, neutral_pt_min):
    """Return the weights of a massless `event`, from the PUPPI class in Delphes's library.

    It runs in a subprocess, because that library has its own copy of FastJet's symbols.
    """
    _, card = delphes.find_installation()
    library = next(card.parents[1].glob("**/libDelphes.so"))
    is_track = event.charge != 0
    kinds = is_track * (1 + event.extras["is_pileup"])
    coordinates = (f(event.p4) for f in (kinematics.pt, kinematics.eta, kinematics.phi))
    rows = np.column_stack([*coordinates, kinds, event.charge]).astype(np.float32)
    (directory / "peer.cpp").write_text(PUPPI_SOURCE)
    flags = f"-DRADIUS={radius}", f"-DPT={neutral_pt_min}", f"-Wl,-rpath,{library.parent}"
    flags += "-Wl,--allow-shlib-undefined", "-o", "peer"
    subprocess.run(["c++", "peer.cpp", library, *flags], cwd=directory, check=True)
    process = subprocess.run(
        directory / "peer", input=rows.tobytes(), capture_output=True, check=True
    )
    return np.frombuffer(process.stdout[-8 * len(rows) :])


def run_delphes_puppi(events, directory, **options):
    """Yield each event as PUPPI got it, with the extras `is_pileup` and Delphes's `weight`.

    Delphes draws each event's pile-up from that of all `events`, and rotates it.
    """
    particles = events.particles
    pdg_id = np.where(particles.charge == 0, 22, 211 * particles.charge).astype(int)
    particles = replace(particles, pdg_id=pdg_id, vertex=None)
    for name, is_pileup in (("in", False), ("pool", True)):
        part = particles[particles.extras["is_pileup"] == is_pileup]
        text = delphes._format_hepmc(replace(events, particles=part, has_overlay=False))
        (directory / f"{name}.hepmc").write_text(text)
    (directory / "card.tcl").write_text(PUPPI_CARD.format(**options))
    executable, _ = delphes.find_installation()
    command = [executable.with_name("hepmc2pileup"), "pool.pileup", "pool.hepmc"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    delphes._run_delphes(executable, directory)
    with uproot.open(directory / "out.root") as file:

        def read_branch(field, *names):
            parts = [file["Delphes"][f"{x}.{field}"].array(library="np") for x in names]
            return [np.concatenate(x).astype(float) for x in zip(*parts, strict=True)]

        fields = "PT", "Eta", "Phi", "Charge", "IsPU"
        inputs = [read_branch(field, "Track", "Neutral") for field in fields]
        outputs = [read_branch(field, "Weighted") for field in fields[:3]]
    for pt, eta, phi, charge, is_pileup, *weighted in zip(*inputs, *outputs, strict=True):
        rows = (abs(weighted[1][:, None] - eta) + abs(weighted[2][:, None] - phi)).argmin(axis=1)
        weight = np.bincount(rows, weighted[0], len(pt)) / pt
        extras = {"is_pileup": is_pileup > 0, "weight": weight}
        yield Jets.from_ptetaphim(pt, eta, phi, charge=charge, extras=extras)
