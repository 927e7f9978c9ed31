"""`generate`: simulate jets from a recipe or a Les Houches file, and write a store."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from jetjax._runtime.files import PathLike
from jetjax._runtime.jobs import Job, Task, TaskResult, make_store
from jetjax.data.hashing import compute_digest
from jetjax.data.particles import Events
from jetjax.data.sample import Sample
from jetjax.errors import InputError, check_minimum, prefix_errors
from jetjax.io.events import lhe as lhe_files
from jetjax.io.formats import detect_format
from jetjax.io.remote import fetch_file, identify_location, parse_location
from jetjax.simulation import pythia
from jetjax.simulation.mitigation import Mitigation, parse_mitigation
from jetjax.simulation.pileup import PileupOverlay, build_minimum_bias_settings, validate_pileup
from jetjax.simulation.recipe import Recipe, load_recipe
from jetjax.simulation.reconstruction import reconstruct_jets, validate_detector
from jetjax.simulation.selection import DEFAULT_SELECTION

# Each task initializes a new Pythia, so that its jets depend only on its seed and not on the
# worker's earlier tasks. With this many jets, initialization is a few percent of a task's time.
JETS_PER_TASK = 500
# A recipe is rejected after this many consecutive events without a selected jet.
MAX_EVENTS_WITHOUT_JET = 5000


class _Simulation(NamedTuple):
    """What every task of a job shares. `name` is the recipe or the file, for error messages."""

    name: str
    recipe: Recipe
    detector: str
    pileup: float
    mitigation: tuple[Mitigation, ...]

    def reconstruct_batches(
        self, batches: Iterator[Events], seed: int, beam_settings: Sequence[str] = ()
    ) -> Iterator[tuple[Sample, Counter[str]]]:
        """Yield the jets and counts of each batch. `beam_settings` override the recipe's."""
        if self.pileup:
            settings = build_minimum_bias_settings([*self.recipe.pythia, *beam_settings])
            batches = map(PileupOverlay(settings, self.pileup, seed).add_pileup, batches)
        for events in batches:
            yield reconstruct_jets(events, self.recipe.jets, self.detector, 0, self.mitigation)


def generate(
    recipe: PathLike | None,
    jets: int | None,
    out: PathLike,
    *,
    lhe: PathLike | None = None,
    seed: int = 0,
    detector: str = "none",
    pileup: float = 0,
    mitigation: str | Sequence[str] | None = None,
    label: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    **cuts: Any,
) -> Path:
    """Simulate events with Pythia 8, cluster them with FastJet, and write the jets to a store.

    The jets depend only on the recipe and `seed`, not on the number of workers. A larger `jets`
    extends the same sequence.

    Args:
        recipe: the name of a built-in recipe, or the path of a TOML file.
        jets: the number of jets to write.
        out: the store's directory. Repeating a call resumes it, or does nothing if it finished.
        lhe: the path or URL of a Les Houches file, whose events replace the recipe's processes.
            `recipe` may then be None for the default cuts of `convert`, and `jets` may be None
            for the whole file.
        seed: the random seed, from 0 to 2^32 - 1.
        detector: "none" for generator particles, "cms" for the built-in fast simulation,
            "cms-tracks" for the same with impact parameters, or "delphes". With a detector, jets
            have the columns `true_pt` and `true_mass`, in GeV.
        pileup: the mean number of minimum-bias collisions to overlay on each event before the
            detector, up to 300. Constituents then have the extra `is_pileup`, and jets the columns
            `pileup_count`, `pileup_pool`, `true_pt` and `true_mass`.
        mitigation: the pile-up mitigation before jet finding: "chs", "soft_killer" or "puppi",
            with any options as in "soft_killer:grid_size=0.5"; or a list, to apply in order.
        label, cuts: overrides of the recipe's label and of the fields of its `Selection`.
        workers: the number of processes; one per core by default.
        scheduler: the address of a Dask scheduler to run on.

    Returns:
        The path of the store.
    """
    if lhe is None and (recipe is None or jets is None):
        raise InputError("pass a recipe and `jets`, or a Les Houches file as `lhe`")
    config = Recipe((), DEFAULT_SELECTION) if recipe is None else load_recipe(recipe)
    config = msgspec.structs.replace(config, jets=config.jets.changed(**cuts))
    check_minimum("jets", 1 if jets is None else jets, 1)
    validate_detector(detector, seed)
    validate_pileup(pileup)
    steps = parse_mitigation(mitigation)
    simulation = _Simulation(str(recipe), config, detector, float(pileup), steps)
    with prefix_errors(recipe):
        pythia.configure_pythia(config.pythia)
    # The text of the settings is hashed: editing a built-in recipe's `pythia` changes its jets.
    base_seed = int(compute_digest(msgspec.json.encode([config.pythia, seed])), 16)
    origin: dict[str, Any] = {"label": label or config.label, "recipe": config}
    origin |= {"detector": detector, "seed": seed, "jets": jets}
    # Absent unless used, so that the origins of earlier releases remain equal.
    origin |= {key: x for key, x in (("pileup", float(pileup)), ("mitigation", steps)) if x}
    packages = ("pythia8mc", "fastjet")
    if lhe is None:
        assert recipe is not None and jets is not None  # noqa: PT018
        simulate = partial(_simulate_jets, simulation)
        tasks = (
            partial(simulate, base_seed + index, min(JETS_PER_TASK, remaining))
            for index, remaining in enumerate(range(jets, 0, -JETS_PER_TASK))
        )
        job = Job(f"Generating {Path(recipe).stem}", origin, tasks, jets, packages)
        return make_store(job, Path(out), workers, scheduler)
    location = parse_location(lhe)
    with fetch_file(location) as path:
        with prefix_errors(location):
            detect_format(path)
        origin["lhe"] = identify_location(location)
        shower_tasks = _make_shower_tasks(path, simulation._replace(name=str(location)), base_seed)
        job = Job("Events showered", origin, shower_tasks, None, packages, jets)
        return make_store(job, Path(out), workers, scheduler)


def _make_shower_tasks(path: Path, simulation: _Simulation, seed: int) -> Iterator[Task]:
    with prefix_errors(simulation.name):
        for block in lhe_files.iterate_blocks(path):
            block_seed = seed + int(compute_digest(block.text.encode()), 16)
            yield partial(_shower_block, simulation, block_seed, block)


def _shower_block(simulation: _Simulation, seed: int, block: lhe_files.EventBlock) -> TaskResult:
    with prefix_errors(simulation.name):
        settings = simulation.recipe.pythia
        batches = pythia.shower_events(settings, seed, block.text, block.event_count)
        beam_settings = lhe_files.read_beam_settings(block.text) if simulation.pileup else []
        results = list(simulation.reconstruct_batches(batches, seed, beam_settings))
    samples, batch_counts = zip(*results, strict=True)
    counts = sum(batch_counts, Counter[str]())
    counts["failed"] = block.event_count - counts["events"]
    return TaskResult(Sample.concatenate(samples).in_memory(), counts, block.event_count)


def _simulate_jets(simulation: _Simulation, seed: int, jet_count: int) -> TaskResult:
    """Return the first `jet_count` selected jets of Pythia's events for `seed`."""
    # Small batches waste few events at the end; Delphes needs larger ones to amortize its startup.
    batch_size = 256 if simulation.detector == "delphes" and not simulation.pileup else 32
    samples: list[Sample] = []
    counts = Counter[str]()
    events_without_jet = 0
    with prefix_errors(simulation.name):
        batches = pythia.generate_events(simulation.recipe.pythia, seed, batch_size)
        results = simulation.reconstruct_batches(batches, seed)
        while sum(map(len, samples)) < jet_count:
            sample, batch_counts = next(results)
            samples.append(sample)
            counts.update(batch_counts)
            events_without_jet = 0 if len(sample) else events_without_jet + batch_counts["events"]
            if events_without_jet >= MAX_EVENTS_WITHOUT_JET:
                raise InputError(
                    f"no jet passed the cuts in {events_without_jet} consecutive events"
                )
    return TaskResult(Sample.concatenate(samples)[:jet_count].in_memory(), counts, jet_count)
