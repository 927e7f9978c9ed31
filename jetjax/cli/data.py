"""The commands that generate, convert and describe jets."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import jetjax
from jetjax._runtime.progress import log
from jetjax.cli.options import (
    Background,
    BodyCount,
    Data,
    OutputDirectory,
    OutputTable,
    Radius,
    Signal,
    drop_unset,
)

Detector = Annotated[
    str,
    Option(
        help="none, cms (built in), cms-tracks (cms with measured impact parameters) or delphes "
        "(if installed)."
    ),
]
Mitigation = Annotated[
    list[str] | None,
    Option(
        help="Remove pile-up before jet finding: chs, soft_killer or puppi, with any options as in "
        "soft_killer:grid_size=0.5. Repeatable."
    ),
]
Workers = Annotated[
    int | None, Option(help="The number of worker processes (default: one per core).")
]
Scheduler = Annotated[str | None, Option(help="The address of a Dask cluster to run on.")]
Label = Annotated[str | None, Option(help="The class name of these jets.")]
JetRadius = Annotated[
    float | None, Option(help="The anti-kT radius (default: the recipe's, or 0.8).")
]
PtMin = Annotated[
    float | None, Option(help="The minimum jet pT in GeV (default: the recipe's, or 20).")
]
PtMax = Annotated[float | None, Option(help="The maximum jet pT in GeV.")]
EtaMax = Annotated[float | None, Option(help="The maximum jet |eta|.")]
Leading = Annotated[int | None, Option(help="The maximum number of jets per event, by pT.")]
JetCollection = Annotated[
    str | None, Option(help="Read this jet collection from the file, such as FatJet.")
]
Weight = Annotated[
    str | None, Option(help="The event weight's name or index (default: the nominal).")
]
Match = Annotated[
    list[int] | None,
    Option(metavar="PDG_ID", help="Select jets near this signed truth particle. Repeatable."),
]


def demo(
    out: OutputDirectory = Path("demo"),
    jets: Annotated[int | None, Option(help="The number of jets per class.")] = None,
) -> None:
    """Simulate top and QCD jets, train four taggers, and write a report."""
    print(jetjax.demo(out, **drop_unset({"jets": jets})))


def generate(
    out: OutputDirectory,
    recipe: Annotated[
        str | None, Argument(help="A recipe, such as top_500, or a TOML file.")
    ] = None,
    jets: Annotated[int | None, Option(help="The number of jets to write.")] = None,
    lhe: Annotated[
        str | None, Option(help="Shower the events of this Les Houches file or URL.")
    ] = None,
    seed: int = 0,
    detector: Detector = "none",
    pileup: Annotated[
        float | None, Option(help="The mean number of pile-up collisions per event.")
    ] = None,
    mitigation: Mitigation = None,
    label: Label = None,
    radius: JetRadius = None,
    pt_min: PtMin = None,
    pt_max: PtMax = None,
    eta_max: EtaMax = None,
    match: Match = None,
    leading: Leading = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Simulate jets with Pythia 8 and FastJet."""
    options = drop_unset(locals())
    print(jetjax.generate(options.pop("recipe", None), options.pop("jets", None), **options))


def convert(
    files: Annotated[
        list[str],
        Argument(
            help="Paths or URLs of HepMC, Delphes or NanoAOD events, jets, or dataset configs."
        ),
    ],
    out: OutputDirectory,
    label: Label = None,
    jets: JetCollection = None,
    particles: Annotated[
        str | None, Option(help="The collection to cluster, such as Particle or PFCands.")
    ] = None,
    radius: JetRadius = None,
    pt_min: PtMin = None,
    pt_max: PtMax = None,
    eta_max: EtaMax = None,
    match: Match = None,
    leading: Leading = None,
    detector: Detector = "none",
    seed: Annotated[int, Option(help="The seed of the detector simulation.")] = 0,
    mitigation: Mitigation = None,
    weight: Weight = None,
    keep: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Keep only these extra columns. Repeatable."),
    ] = None,
    signal: Signal = None,
    background: Background = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Convert event files or jet files to a store."""
    store = jetjax.convert(**drop_unset(locals()))
    from jetjax.io.store import read_manifest

    if len(read_manifest(store).classes) == 2:
        signal_name = jetjax.load(store).classes.signal
        description = "label 1" if signal_name == "signal" else signal_name
        log.info("Signal: %s", description or "ambiguous, so train requires --signal")
    print(store)


def info(
    data: Data, as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False
) -> None:
    """Summarize a store or a jet file."""
    summary = jetjax.info(data)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print(*(f"{key:<14}{_format_value(value)}" for key, value in summary.items()), sep="\n")


def features(
    data: Data,
    sets: Annotated[
        list[str],
        Option(
            "--set",
            help="nbody, nsubjettiness, image, telescoping, soft_drop, trim, filter, subjets, "
            "exclusive_subjets, merging_scales, efps, eec, e3c, correlators, angularities, charge, "
            "lund, lund_image, lund_tree or cms, with any options as in "
            "soft_drop:z_cut=0.2,beta=1. Repeatable.",
        ),
    ],
    out: OutputTable,
    m: BodyCount = None,
    radius: Radius = None,
    jets: JetCollection = None,
    weight: Weight = None,
    events: Annotated[
        bool, Option("--events", help="Write one row per event, from its visible particles.")
    ] = False,
) -> None:
    """Compute features, and write one row per jet."""
    print(jetjax.write_features(**drop_unset(locals())))


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_format_value(entry)}" for key, entry in value.items())
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    return "none" if value is None else str(value)


COMMANDS = (demo, generate, convert, info, features)
