"""Detector simulation by the external Delphes executable, with its CMS card."""

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from jetjax import kinematics
from jetjax.data.hashing import splitmix64
from jetjax.data.particles import PILEUP_FLAG, Events, Particles, get_candidate_pdg_ids
from jetjax.errors import InputError

_EXECUTABLE = "DelphesHepMC2"
# Delphes 3.5.1 crashes in its calorimeter in about 2% of runs, and not reproducibly.
_MAX_ATTEMPTS = 4
# HepMC has no pile-up flag. So pile-up gets this delay, in mm / c, which affects only the times of
# the candidates. A calorimeter cell's time is a weighted mean, so its dominant source decides.
_PILEUP_DELAY = 1e9
_MM_PER_SECOND = 2.99792458e11
_FLOW_COLLECTIONS = ("EFlowTrack", "EFlowPhoton", "EFlowNeutralHadron")

# Appended to the card: stop after particle flow, and write only its candidates.
_CARD_SUFFIX = """
set RandomSeed {seed}
set ExecutionPath {{{modules} FlowWriter}}
module TreeWriter FlowWriter {{
  add Branch HCal/eflowTracks EFlowTrack Track
  add Branch ECal/eflowPhotons EFlowPhoton Tower
  add Branch HCal/eflowNeutralHadrons EFlowNeutralHadron Tower
}}
"""


def find_installation() -> tuple[Path, Path]:
    """Return the executable and the CMS card, from `DELPHES_DIR` or else from `PATH`."""
    prefix = os.environ.get("DELPHES_DIR")
    search_path = f"{prefix}{os.pathsep}{prefix}/bin" if prefix else None
    if location := shutil.which(_EXECUTABLE, path=search_path):
        executable = Path(location).resolve()
        for directory in executable.parents[:2]:
            card = directory / "cards" / "delphes_card_CMS.tcl"
            if card.is_file():
                return executable, card
    raise InputError(
        f"cannot find {_EXECUTABLE} and its cards; run `conda install -c conda-forge delphes`, set "
        "DELPHES_DIR to a Delphes build, or use the built-in `detector='cms'`"
    )


def simulate_detector(events: Events, seed: int) -> Particles:
    """Return massless particle-flow candidates: per event, tracks, photons, neutral hadrons."""
    from jetjax.io.events.delphes import read_events  # uproot is slow to import

    executable, card = find_installation()
    # Nonzero, because Delphes replaces a seed of 0 with the time.
    seed = int(splitmix64(splitmix64(events.ids[:1]) ^ np.uint64(seed))[0]) % (2**31 - 1) + 1
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "card.tcl").write_text(_extend_card(card.read_text(), seed))
        Path(directory, "in.hepmc").write_text(_format_hepmc(events))
        _run_delphes(executable, Path(directory))
        detected = read_events(Path(directory, "out.root"), names=_FLOW_COLLECTIONS)
        extras = _read_pileup_flags(Path(directory, "out.root")) if events.has_overlay else {}
    if len(detected) != len(events):
        raise InputError(f"Delphes returned {len(detected)} of {len(events)} events")
    candidates = detected.particles
    direction = kinematics.eta(candidates.p4), kinematics.phi(candidates.p4)
    p4 = kinematics.p4_from_ptetaphim(kinematics.pt(candidates.p4), *direction, 0.0)
    pdg_id = get_candidate_pdg_ids(candidates.pdg_id, candidates.charge)
    return replace(candidates, p4=p4, pdg_id=pdg_id, extras=extras)


def _read_pileup_flags(path: Path) -> dict[str, np.ndarray]:
    """Return the extra that marks the delayed candidates, in the order of `read_events`."""
    import awkward as ak
    import uproot

    with uproot.open(path) as file:
        times = [file["Delphes"][f"{name}.T"].array() for name in _FLOW_COLLECTIONS]
    seconds = ak.flatten(ak.concatenate(times, axis=1)).to_numpy()
    return {PILEUP_FLAG: seconds > _PILEUP_DELAY / _MM_PER_SECOND / 2}


def _run_delphes(executable: Path, directory: Path) -> None:
    command = [str(executable), "card.tcl", "out.root", "in.hepmc"]
    for _ in range(_MAX_ATTEMPTS):
        (directory / "out.root").unlink(missing_ok=True)
        process = subprocess.run(
            command, cwd=directory, capture_output=True, text=True, errors="replace"
        )
        if not process.returncode:
            return
    errors = " ".join(re.findall(r"\*\* ERROR.*\n?.*|\*\*\* Break.*", process.stderr))
    raise InputError(f"Delphes failed with exit status {process.returncode}: {errors[:300]}")


def _extend_card(card: str, seed: int) -> str:
    modules = re.search(r"set ExecutionPath \{(.*?\bHCal)\b", card, re.DOTALL)
    if not modules:
        raise InputError("the CMS card has no HCal in its ExecutionPath; expected Delphes 3.5")
    return card + _CARD_SUFFIX.format(seed=seed, modules=modules[1])


def _format_hepmc(events: Events) -> str:
    """Serialize the final state as HepMC2, with one vertex per particle."""
    particles = events.particles
    vertices = np.zeros((len(particles), 3)) if particles.vertex is None else particles.vertex
    is_delayed = particles.extras[PILEUP_FLAG] if events.has_overlay else np.zeros(len(particles))
    vertices = np.column_stack([vertices, _PILEUP_DELAY * is_delayed])
    columns = particles.pdg_id, particles.p4, kinematics.mass(particles.p4), vertices
    records = [
        f"V {-n} 0 {x} {y} {z} {t:g} 0 1 0\nP {n} {pdg_id} {px} {py} {pz} {e} {mass} 1 0 0 0 0\n"
        for n, (pdg_id, (px, py, pz, e), mass, (x, y, z, t)) in enumerate(
            zip(*(column.tolist() for column in columns), strict=True), start=1
        )
    ]
    offsets = np.searchsorted(particles.event, np.arange(len(events) + 1))
    return "".join(
        f"E {number} 0 0 0 0 0 0 {stop - start} 0 0 0 1 1\nU GEV MM\n{''.join(records[start:stop])}"
        for number, (start, stop) in enumerate(pairwise(offsets))
    )
