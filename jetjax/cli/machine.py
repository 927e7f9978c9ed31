"""The command that tests this machine's devices."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import jetjax


def check(
    json: Annotated[Path | None, Option(help="Also write the results to this JSON file.")] = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Check only this feature or tagger. Repeatable."),
    ] = None,
) -> None:
    """Compare every feature and tagger on this machine with the CPU reference implementation."""
    report = jetjax.check(json, only or ())
    print(*(f"{name} {version}" for name, version in report.versions.items()), sep=", ")
    print("Devices:", ", ".join(report.devices))
    print(
        f"{'':28}{'precision':10}{'length':>6}{'value':>9}{'gradient':>10}{'us/jet':>10}{'MB':>7}"
    )
    for result in report.findings:
        errors = f"{result.value_error:9.0e}{result.gradient_error:10.0e}"
        cost = f"{1e6 * result.seconds:10.1f}{result.megabytes:7.0f}"
        status = "" if result.agrees else "  DISAGREES"
        case = f"{result.kind:9}{result.name:19}{result.precision:10}{result.padded_length:6}"
        print(f"{case}{errors}{cost}{status}")
        if result.exception:
            print(f"{'':9}{result.exception}")
    if report.peak_megabytes:
        print(f"Peak device memory: {report.peak_megabytes:.0f} MB")
    mismatch_count = sum(not result.agrees for result in report.findings)
    print(f"{mismatch_count or 'None'} of {len(report.findings)} disagree with the reference.")
    raise Exit(0 if report.agrees else 1)


COMMANDS = (check,)
