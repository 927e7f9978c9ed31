"""The commands that train and use taggers."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option
from typer.core import TyperCommand

import jetjax
from jetjax.cli.options import (
    Background,
    BodyCount,
    Data,
    OutputDirectory,
    OutputTable,
    RunDirectory,
    Signal,
    add_setting_flags,
    drop_unset,
)
from jetjax.errors import InputError
from jetjax.settings import PYTHON_ARGUMENTS, SETTINGS

Figures = Annotated[bool, Option("--figures", help="Also write each plot as PNG and PDF.")]
Against = Annotated[str | None, Option(help="Of over two classes, the background for rejections.")]
Extrapolate = Annotated[
    bool | None, Option("--extrapolate", help="Accept a different pT range or detector.")
]
CustomTagger = Annotated[
    str | None, Option(metavar="MODULE:NAME", help="Import the run's custom tagger from here.")
]
_COLUMN_HELP = (
    "The column of {}, in each input that has it; A,B if the inputs name it differently; or none "
    "to ignore such columns."
)
LabelColumn = Annotated[str | None, Option(help=_COLUMN_HELP.format("labels"))]
WeightColumn = Annotated[str | None, Option(help=_COLUMN_HELP.format("weights"))]
TaggerOptions = Annotated[
    list[str] | None,
    Option(metavar="NAME=VALUE", help="An option of the tagger; a list as 16,16. Repeatable."),
]
Coordinator = Annotated[str | None, Option(help="Multi-host: the host:port of process 0.")]
ProcessCount = Annotated[int | None, Option(help="Multi-host: the process count.")]
ProcessId = Annotated[int | None, Option(help="Multi-host: this process's index.")]


class TrainCommand(TyperCommand):
    """Lists the taggers only when help is shown, because their registry imports JAX."""

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from jetjax.taggers import TAGGERS

        with formatter.section("Taggers"):
            formatter.write_text(", ".join(TAGGERS))


@add_setting_flags
def train(
    out: OutputDirectory,
    tagger: Annotated[
        str | None, Argument(help="A tagger listed below, or your own as MODULE:NAME.")
    ] = None,
    data: Annotated[
        list[str] | None,
        Argument(
            help="Labelled jets, or one input per class. Of two inputs, the signal is the one "
            "not named as a background (qcd, bkg), or else the first."
        ),
    ] = None,
    config: Annotated[
        Path | None, Option(help="A TOML file of settings, which flags override.")
    ] = None,
    m: BodyCount = None,
    mass: Annotated[
        bool | None, Option(help="nbody, cnn, cnn1: add the jet mass as an input.")
    ] = None,
    option: TaggerOptions = None,
    coordinator: Coordinator = None,
    processes: ProcessCount = None,
    process_id: ProcessId = None,
    **setting_flags: Any,
) -> None:
    """Train a tagger, and evaluate it on a test split."""
    options = _parse_tagger_options(option)
    flags = drop_unset({"tagger": tagger, "data": data, "m": m, "mass": mass} | setting_flags)
    settings = jetjax.read_settings(config) if config else {}
    settings |= options | flags
    if not settings.keys() >= {"tagger", "data"}:
        raise BadParameter("TAGGER and DATA are required, as arguments or in the --config file")
    jetjax.join_hosts(coordinator, processes, process_id)
    _print_test_results(jetjax.train(**settings, out=out), out)


@add_setting_flags
def pretrain(
    tagger: Annotated[str, Argument(help="part, lgatr or particlenet.")],
    directory: Annotated[Path, Argument(help="JetClass's train_100M, val_5M and test_20M.")],
    out: OutputDirectory,
    stores: Annotated[
        Path | None, Option(help="Where to copy the jets (default: jetclass-stores beside --out).")
    ] = None,
    option: TaggerOptions = None,
    coordinator: Coordinator = None,
    processes: ProcessCount = None,
    process_id: ProcessId = None,
    **setting_flags: Any,
) -> None:
    """Train a tagger on JetClass. Its published settings replace the defaults shown below."""
    settings = _parse_tagger_options(option, "directory", "stores") | drop_unset(setting_flags)
    jetjax.join_hosts(coordinator, processes, process_id)
    _print_test_results(jetjax.pretrain(tagger, directory, out, stores=stores, **settings), out)


def _parse_tagger_options(entries: list[str] | None, *own_arguments: str) -> dict[str, Any]:
    options = dict(map(_parse_option, entries or ()))
    arguments = {*SETTINGS, "tagger", "data", "out", *PYTHON_ARGUMENTS, *own_arguments}
    if reserved := options.keys() & arguments:
        raise InputError(f"`{min(reserved)}` is a setting of train, not an option of the tagger")
    return options


def _print_test_results(run: Any, out: Path) -> None:
    from jetjax.data.classes import describe_signal
    from jetjax.evaluation.auxiliary import format_auxiliary_summary

    parts = [f"test {run.task.format_summary(run.metrics)}"]
    if matched := run.metrics.get("matched"):
        parts.append(f"with matched pT spectra, {run.task.format_summary(matched)}")
    if "filters" in run.metrics:
        parts.append("{live_filters} of {filters} filters alive".format(**run.metrics))
    if len(run.classes) == 2:
        parts.append(describe_signal(run.classes))
    print(f"{out}:", "; ".join(parts))
    for name, metrics in run.metrics.get("auxiliary", {}).items():
        print(f"  {format_auxiliary_summary(name, metrics)}")


def _parse_option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise BadParameter(f"--option takes NAME=VALUE, got {text!r}")
    return name.strip(), value.strip()


def predict(
    run: RunDirectory,
    data: Data,
    out: OutputTable,
    extrapolate: Extrapolate = None,
    tagger: CustomTagger = None,
) -> None:
    """Score jets, and write one row per jet."""
    jetjax.predict(**drop_unset(locals()))
    print(out)


def calibrate(
    run: RunDirectory,
    data: Annotated[list[str], Argument(help="Labelled jets, or unlabelled background jets.")],
    out: OutputDirectory,
    mistag: Annotated[
        list[float] | None,
        Option(help="The fraction of background that passes (default 0.05). Repeatable."),
    ] = None,
    flat_in: Annotated[
        list[str] | None,
        Option(help="Flatten the mistag rate in this column, such as sd_mass. At most twice."),
    ] = None,
    of_class: Annotated[
        str | None, Option("--class", help="The signal, for a run of over two classes.")
    ] = None,
    signal: Signal = None,
    background: Background = None,
    label_column: LabelColumn = None,
    weight_column: WeightColumn = None,
    extrapolate: Extrapolate = None,
    tagger: CustomTagger = None,
) -> None:
    """Write a run with working points."""
    task = jetjax.calibrate(**drop_unset(locals())).task
    cuts = (f"{point.name} is logit > {point.cut:.4f}" for point in getattr(task, "points", ()))
    print(f"{out}:", "; ".join(cuts))


def compare(
    runs: Annotated[list[Path], Argument(help="Run directories.")],
    out: OutputDirectory,
    data: Annotated[
        list[str] | None,
        Option(help="Evaluate on these jets instead of the test split. Repeatable."),
    ] = None,
    signal: Signal = None,
    background: Background = None,
    against: Against = None,
    label_column: LabelColumn = None,
    weight_column: WeightColumn = None,
    mistag: Annotated[float | None, Option(help="The mistag rate to show (default 0.05).")] = None,
    mass: Annotated[str | None, Option(help="The mass column, such as sd_mass.")] = None,
    extrapolate: Extrapolate = None,
    figures: Figures = False,
    tagger: Annotated[
        list[str] | None,
        Option(metavar="MODULE:NAME", help="With --data: import a custom tagger. Repeatable."),
    ] = None,
) -> None:
    """Write report.html, which compares runs."""
    print(jetjax.compare(**drop_unset(locals())))


def explain(
    run: RunDirectory,
    data: Data,
    out: OutputDirectory,
    jets: Annotated[int | None, Option(help="The maximum number of jets (default 4000).")] = None,
    of_class: Annotated[str | None, Option("--class", help="The class to explain.")] = None,
    figures: Figures = False,
    tagger: CustomTagger = None,
) -> None:
    """Write report.html, which shows the constituents that determine the score."""
    jetjax.explain(**drop_unset(locals()))
    print(out / "report.html")


def import_2pcnn(
    weights: Annotated[Path, Argument(help="A Keras .h5 file published with arXiv:1911.02020.")],
    out: OutputDirectory,
) -> None:
    """Convert the published 2PCNN weights to a run."""
    print(jetjax.import_2pcnn(weights, out).folder)


def import_weaver(
    weights: Annotated[Path, Argument(help="The .pt file of a ParticleNet or a ParT.")],
    config: Annotated[Path, Option(help="The YAML data config that it was trained with.")],
    out: OutputDirectory,
    radius: Annotated[float | None, Option(help="The jet radius of its training data.")] = None,
    signal: Annotated[str | None, Option(help="Of two classes, the signal.")] = None,
    option: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="An option that the weights lack, such as neighbours."),
    ] = None,
    network: Annotated[
        Path | None, Option(help="weaver's network config, to read such options from.")
    ] = None,
    scores: Annotated[Path | None, Option(help="weaver's scores, to verify against.")] = None,
    jets: Annotated[list[str] | None, Option(help="The jets that --scores is for.")] = None,
    score_column: Annotated[str | None, Option(help="The column of --scores.")] = None,
    as_published: Annotated[
        bool | None, Option("--as-published", help="Confirm that other options are as published.")
    ] = None,
) -> None:
    """Convert weights trained by weaver to a run."""
    arguments = drop_unset(locals())
    options = dict(map(_parse_option, arguments.pop("option", ())))
    run = jetjax.import_weaver(**arguments, options=options)
    print(run.folder)


def export(
    run: RunDirectory,
    out: Annotated[Path, Option(help="FILE.onnx, or FILE.jax for jax.export.")],
    net_only: Annotated[
        bool | None, Option("--net-only", help=".onnx: take features instead of four-momenta.")
    ] = None,
    slots: Annotated[
        int | None, Option(help=".jax: the maximum constituent count (default 256).")
    ] = None,
    tagger: CustomTagger = None,
) -> None:
    """Write a tagger as one file that runs without jetjax."""
    print(jetjax.export(**drop_unset(locals())))


COMMANDS = (
    train,
    pretrain,
    predict,
    calibrate,
    compare,
    explain,
    import_2pcnn,
    import_weaver,
    export,
)
