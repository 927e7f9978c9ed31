"""Event generation, HepMC conversion, and the wall time of each command."""

import os
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

import fastjet
import pyhepmc

import jetjax
from benchmarks.harness import (
    WORK_DIRECTORY,
    load_top_jets,
    make_row,
    register_case,
    time_best,
    time_once,
)
from jetjax.io import store
from jetjax.simulation import particle_flow, pythia, recipe
from jetjax.taggers import TAGGERS


@register_case("generate")
def time_generation():
    settings = recipe.load_recipe("top").pythia
    with tempfile.TemporaryDirectory() as directory:
        jetjax.generate("top", 1, Path(directory, "warm"), workers=1)
        seconds = time_once(
            lambda: jetjax.generate("top", 1000, Path(directory, "jets"), workers=1)
        )
        events = store.read_manifest(Path(directory, "jets")).counts["events"]

    def run_pythia_only():
        generator = pythia.configure_pythia(settings)
        generator.init()
        for _ in range(events):
            generator.next()

    peer_seconds = time_once(run_pythia_only)
    yield make_row("generate", seconds, "bare Pythia", peer_seconds, "event", events)
    (batch,) = islice(pythia.generate_events(settings, 1, 32), 1)
    detector_seconds = time_best(lambda: particle_flow.simulate_detector(batch, 0))
    yield make_row(
        "the cms detector", detector_seconds, "bare Pythia", peer_seconds * 32 / events, "event", 32
    )


def write_hepmc_file(copies):
    """Return a file of 50 Pythia events, with full histories, repeated `copies` times."""
    path = WORK_DIRECTORY / f"events_{copies}.hepmc"
    if path.exists():
        return path
    generator = pythia.configure_pythia(recipe.load_recipe("top").pythia)
    events = []
    generator.init()
    while len(events) < 50 and generator.next():
        event, particles, end_vertices = pyhepmc.GenEvent(), {}, {}
        for index in range(1, generator.event.size()):
            particle = generator.event[index]
            particles[index] = pyhepmc.GenParticle(
                (particle.px(), particle.py(), particle.pz(), particle.e()),
                particle.id(),
                particle.statusHepMC(),
            )
            mother = particle.mother1() if 0 < particle.mother1() < index else None
            if mother and mother not in end_vertices:
                position = particle.xProd(), particle.yProd(), particle.zProd(), particle.tProd()
                end_vertices[mother] = pyhepmc.GenVertex(position)
                end_vertices[mother].add_particle_in(particles[mother])
                event.add_vertex(end_vertices[mother])
            if mother:
                end_vertices[mother].add_particle_out(particles[index])
        events.append(event)
    with pyhepmc.open(path, "w") as file:
        for event in events * copies:
            file.write(event)
    return path


def cluster_with_pyhepmc_and_fastjet(path):
    definition, jets = fastjet.JetDefinition(fastjet.antikt_algorithm, 0.8), []
    with pyhepmc.open(path) as file:
        for event in file:
            final_momenta = [
                x.momentum
                for x in event.particles
                if x.status == 1 and abs(x.pid) not in (12, 14, 16)
            ]
            sequence = fastjet.ClusterSequence(
                [fastjet.PseudoJet(x.px, x.py, x.pz, x.e) for x in final_momenta], definition
            )
            for jet in sequence.inclusive_jets(20):
                jets.append([(x.px(), x.py(), x.pz(), x.e()) for x in jet.constituents()])
    return jets


@register_case("convert", 6, 60)
def time_hepmc_conversion(copies):
    path, events = write_hepmc_file(copies), 50 * copies
    with tempfile.TemporaryDirectory() as directory:
        jetjax.convert(write_hepmc_file(1), Path(directory, "warm"), workers=1)
        seconds = time_once(lambda: jetjax.convert(path, Path(directory, "jets"), workers=1))
    row = make_row(f"convert, {events:,} HepMC events", seconds, per="event", count=events)
    peer_seconds = (
        time_once(lambda: cluster_with_pyhepmc_and_fastjet(write_hepmc_file(6))) * copies / 6
    )
    yield row | {"peer": "a pyhepmc and FastJet loop", "ratio": peer_seconds / seconds}


def time_cold_and_warm(command_line, **paths):
    """Return a command's wall time with an empty executable cache, and with a filled one."""
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"JETJAX_CACHE_DIR": str(Path(directory, "cache"))}

        def run_command(name):
            arguments = (
                argument.format(out=Path(directory, name), **paths)
                for argument in command_line.split()
            )
            command = [sys.executable, "-m", "jetjax", *arguments]
            subprocess.run(command, env=environment, check=True, capture_output=True)

        return time_once(lambda: run_command("cold")), time_once(lambda: run_command("warm"))


@register_case("waiting")
def time_command_startup():
    run = jetjax.train("nbody", load_top_jets(1000), WORK_DIRECTORY / "run", epochs=1).folder
    command_lines = {
        "--help": "--help",
        "generate, 1 jet": "generate top --jets 1 --out {out}",
        "generate, 1,000 jets": "generate top --jets 1000 --out {out}",
        "export": "export {run} --out {out}.jax",
    }
    for name, command_line in command_lines.items():
        cold, warm = time_cold_and_warm(command_line, run=run)
        yield make_row(f"jetjax {name}", warm, per="call", cold=cold)


@register_case("train_command", *TAGGERS, is_slow=True)
def time_train_command(name):
    with tempfile.TemporaryDirectory() as directory:
        data = jetjax.save(load_top_jets(1000), Path(directory, "jets"))
        cold, warm = time_cold_and_warm(
            f"train {name} {{data}} --epochs 1 --out {{out}}", data=data
        )
    yield make_row(f"jetjax train {name}, one epoch, 1,000 jets", warm, per="call", cold=cold)
