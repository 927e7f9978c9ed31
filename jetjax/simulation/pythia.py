"""Event generation and parton showering with Pythia 8."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np
import pythia8mc

from jetjax.data.particles import Events, Particles, concatenate_particles, get_charges
from jetjax.errors import InputError
from jetjax.io.events.lhe import disable_unweighting
from jetjax.simulation.visibility import is_visible

_MAX_SEED = 900_000_000  # Pythia's limit
_SHOWER_BATCH_SIZE = 100
_P4_FIELDS = ("px", "py", "pz", "e")
# Pythia silently parses any other value as "off".
_BOOLEAN_VALUES = ("on", "yes", "ok", "true", "1", "off", "no", "false", "0")
# Pythia accepts these settings, but they have no effect unless the main program installs a hook.
_HOOK_SETTING_PREFIXES = ("powheg:", "jetmatching:", "alpgen:", "setlhedecayproduct:")
# Pythia occasionally aborts a valid event. More failures than the sum of these bias the sample.
_MAX_FAILED_FRACTION = 0.02
_EXTRA_FAILED_EVENTS = 2


def generate_events(settings: Sequence[str], seed: int, batch_size: int) -> Iterator[Events]:
    """Yield batches of events indefinitely, from a new Pythia instance.

    An event's id packs the seed and the event's index, so it is reproducible.
    """
    pythia = start_pythia(settings, seed)
    next_id = _get_first_event_id(seed)
    while True:
        events = _generate_some_events(pythia, batch_size, next_id)
        yield events
        next_id += len(events)


def start_pythia(settings: Sequence[str], seed: int) -> Any:
    """Return an initialized Pythia instance."""
    pythia = configure_pythia(settings)
    _initialize_pythia(pythia, seed)
    return pythia


def generate_particles(pythia: Any, event_count: int) -> Particles:
    """Return the final state of exactly `event_count` events, replacing any that Pythia aborts."""
    parts = []
    completed_count = 0
    while completed_count < event_count:
        events = _generate_some_events(pythia, event_count - completed_count, completed_count)
        parts.append(replace(events.particles, event=events.ids[events.particles.event]))
        completed_count += len(events)
    return concatenate_particles(parts)


def _generate_some_events(pythia: Any, max_count: int, first_id: int) -> Events:
    batch = pythia.nextBatch(max_count)
    if not len(batch):
        raise InputError(f"Pythia generates no events with these settings: {_read_errors(pythia)}")
    return _convert_batch(batch, first_id + np.arange(len(batch)))


def shower_events(
    settings: Sequence[str], seed: int, lhe_text: str, event_count: int
) -> Iterator[Events]:
    """Shower the `event_count` events of `lhe_text`, skipping the rare ones that Pythia aborts.

    Settings that enable one of Pythia's internal processes are ignored.
    """
    pythia = _create_pythia(settings)
    for line in settings:
        pythia.readString(line, False)
        if pythia.settings.hasHardProc():
            pythia.settings.resetFlag(line.replace("=", " ").split()[0])
    failed_count = event_count
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "events.lhe")
        path.write_text(disable_unweighting(lhe_text), encoding="utf-8")
        pythia.readString("Beams:frameType = 4")
        pythia.settings.word("Beams:LHEF", str(path))
        _initialize_pythia(pythia, seed)
        for start in range(0, event_count, _SHOWER_BATCH_SIZE):
            batch = pythia.nextBatch(min(_SHOWER_BATCH_SIZE, event_count - start))
            if len(batch):
                failed_count -= len(batch)
                ids = _get_first_event_id(seed) + start + np.arange(len(batch))
                yield _convert_batch(batch, ids)
    max_failed_count = _EXTRA_FAILED_EVENTS + _MAX_FAILED_FRACTION * event_count
    if failed_count == event_count or failed_count > max_failed_count:
        raise InputError(
            f"Pythia failed to shower {failed_count} of {event_count} events: "
            f"{_read_errors(pythia)}"
        )


def _initialize_pythia(pythia: Any, seed: int) -> None:
    for line in ("Random:setSeed = on", f"Random:seed = {seed % _MAX_SEED + 1}"):
        pythia.readString(line)
    if not pythia.init():
        has_process = pythia.settings.hasHardProc() or pythia.mode("Beams:frameType") == 4
        hint = "" if has_process else "; no hard process is enabled"
        raise InputError(f"Pythia failed to initialize: {_read_errors(pythia)}{hint}")


def _read_errors(pythia: Any) -> str:
    """Return Pythia's two most frequent errors, which it reports only on file descriptor 1."""
    for line in ("Stat:showProcessLevel = off", "Stat:showErrors = on"):
        pythia.readString(line)
    with tempfile.TemporaryFile("w+") as capture, os.fdopen(os.dup(1)) as stdout:
        os.dup2(capture.fileno(), 1)
        try:
            pythia.stat()
        finally:
            os.dup2(stdout.fileno(), 1)
        capture.seek(0)
        errors = re.findall(r"(\d+) +(Error in|Abort from) \S+ (.*?) *\|", capture.read())
    # Aborts sort last: they typically only restate that an error occurred.
    errors.sort(key=lambda x: (x[1] != "Error in", -int(x[0])))
    return "; ".join(message for *_, message in errors[:2]) or "it reported no error"


def _get_first_event_id(seed: int) -> int:
    return (seed % _MAX_SEED + 1) << 32


def configure_pythia(settings: Sequence[str]) -> Any:
    """Return an uninitialized Pythia with `settings`; raise on any that it ignores or misparses."""
    pythia = _create_pythia(settings)
    for line in settings:
        name, *values = line.replace("=", " ").split() or [""]
        if name.lower() in ("random:seed", "random:setseed"):
            raise InputError(f"Pythia setting {line!r} is not allowed; pass `seed` instead")
        if name and not name[0].isalnum() and name[0] not in "!#":
            raise InputError(f"Pythia would parse the setting {line!r} as a comment")
        if pythia.settings.isFlag(name) and "".join(values[:1]).lower() not in _BOOLEAN_VALUES:
            raise InputError(f"Pythia setting {line!r}: the value must be on or off")
        old_value = pythia.settings.output(name, False)
        if not pythia.readString(line, False):
            raise InputError(f"Pythia does not recognize the setting {line!r}")
        needs_hook = name.lower().startswith(_HOOK_SETTING_PREFIXES)
        if needs_hook and pythia.settings.output(name, False) != old_value:
            raise InputError(
                f"Pythia setting {line!r} has no effect without a hook that jetjax lacks; shower "
                "with a Pythia program that installs it, and pass its HepMC file to jetjax convert"
            )
        if pythia.settings.isParm(name) and not _is_parsed_exactly(pythia, name, values[0]):
            raise InputError(f"Pythia parses the setting {line!r} as {pythia.parm(name):g}")
    return pythia


def _create_pythia(settings: Sequence[str]) -> Any:
    """Return a silent Pythia with the hooks that `settings` need, without applying `settings`."""
    pythia = pythia8mc.Pythia("", False)
    pythia.readString("Print:quiet = on")
    if any("resonancedecayfilter:" in line.lower() for line in settings):
        hooks = pythia8mc.ResonanceDecayFilterHooks(pythia, pythia.settings, pythia.logger)
        pythia.addUserHooksPtr(hooks)
    return pythia


def _is_parsed_exactly(pythia: Any, name: str, text: str) -> bool:
    """Detect that Pythia silently clipped the number to its range, or stopped at a comma."""
    try:
        return float(text) == pythia.parm(name)
    except ValueError:
        return text.lower() == "default"


def _convert_batch(batch: ak.Array, ids: np.ndarray) -> Events:
    # Accessing the Awkward layout directly saves a tenth of Pythia's run time.
    lists = batch.layout.content("prt")
    record, offsets = lists.content, lists.offsets.data
    pdg_id, status = record["id"].data, record["status"].data
    event = np.repeat(np.arange(len(batch)), np.diff(offsets))

    def stack_fields(layout: Any, rows: np.ndarray, fields: Sequence[str]) -> np.ndarray:
        return np.stack([layout[name].data[rows] for name in fields], axis=-1)

    def select_particles(mask: np.ndarray) -> Particles:
        rows = np.flatnonzero(mask)
        vertex_rows = record["vProd"].index.data[rows]  # negative at the origin
        vertex = np.zeros((len(rows), 3))
        vertex[vertex_rows >= 0] = stack_fields(
            record["vProd"].content, vertex_rows[vertex_rows >= 0], ("px", "py", "pz")
        )
        p4 = stack_fields(record["p"], rows, _P4_FIELDS)
        return Particles(event[rows], p4, pdg_id[rows], get_charges(pdg_id[rows]), vertex)

    # Truth particles: the hard process's outgoing particles, and the last copy of its resonances.
    is_truth = abs(status) == 23
    copies = np.flatnonzero(np.isin(pdg_id, pdg_id[abs(status) == 22]))
    daughters = stack_fields(record, copies, ("daughter1", "daughter2"))
    daughters = daughters + offsets[event[copies], None]
    is_truth[copies] |= (pdg_id[daughters] != pdg_id[copies, None]).all(axis=1)
    products = np.flatnonzero(abs(status) == 23)
    products = products[is_visible(pdg_id[products])]
    mother = np.where(record["mother1"].data > 0, record["mother1"].data + offsets[event], -1)
    decays = _find_descendants(np.flatnonzero(is_truth), products, mother)
    decay_p4 = np.where(decays[..., None] < 0, 0, stack_fields(record["p"], decays, _P4_FIELDS))
    truth = replace(select_particles(is_truth), extras={"decay_p4": decay_p4})
    weights = np.asarray(batch.info.weights[:, 0])
    return Events(ids, weights, select_particles(status > 0), truth)


def _find_descendants(parents: np.ndarray, products: np.ndarray, mother: np.ndarray) -> np.ndarray:
    """Return, for each row in `parents`, its descendants among `products`, padded with -1."""
    descendants: dict[int, list[int]] = {row: [] for row in parents.tolist()}
    for product in products.tolist():
        row = product
        # An incoming parton's mother follows it in the record, which ends the decay chain.
        while 0 <= mother[row] < row:
            row = mother[row]
            if row in descendants:
                descendants[row].append(product)
    max_count = max(map(len, descendants.values()), default=0)
    padded = [rows + [-1] * (max_count - len(rows)) for rows in descendants.values()]
    return np.array(padded, int).reshape(len(parents), max_count)
