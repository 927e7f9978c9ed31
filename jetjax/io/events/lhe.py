"""Splitting of a Les Houches event (LHE) file into small files for Pythia.

Pythia treats a malformed event as the end of the file, so every event is validated here. No XML
parser is used, because many LHE files are not valid XML.
"""

import re
from collections.abc import Iterator
from math import isfinite
from pathlib import Path
from typing import NamedTuple

from jetjax.errors import InputError, prefix_errors
from jetjax.io import text

_EVENTS_PER_BLOCK = 500
_CLOSING_TAG = "</LesHouchesEvents>"


class EventBlock(NamedTuple):
    """The text of a complete LHE file, and its number of events."""

    text: str
    event_count: int


def is_lhe(path: Path) -> bool:
    return "<LesHouchesEvents" in text.read_first_chunk(path)


def iterate_blocks(path: Path) -> Iterator[EventBlock]:
    """Yield the validated events of `path` in blocks, each with a copy of the file header."""
    if not is_lhe(path):
        raise InputError("is not a Les Houches file")
    records = text.iterate_records(path, r"[ \t]*<event[ >]")
    record = next(records)
    header = "".join(record.partition("</init>")[:2]) + "\n"
    events = []
    event_count = 0
    for event_count, record in enumerate(records, start=1):
        with prefix_errors(f"event {event_count}"):
            events.append(_extract_event(record))
        if len(events) == _EVENTS_PER_BLOCK:
            yield _make_block(header, events)
            events = []
    if not event_count:
        raise InputError("contains no events")
    if _CLOSING_TAG not in record:
        raise InputError(f"is truncated after event {event_count}: {_CLOSING_TAG} is missing")
    if events:
        yield _make_block(header, events)


def disable_unweighting(lhe_text: str) -> str:
    """Set IDWTUP to -4, the only strategy under which Pythia preserves all events and weights.

    Under 1 or 2 it discards events to unweight them, and under 3 it sets every weight to 1.
    """
    idwtup = r"(?m)(^\s*<init(?:\s[^>]*)?>\s*(?:\S+\s+){8})\S+"
    return re.sub(idwtup, r"\g<1>-4", lhe_text, count=1)


def read_beam_settings(lhe_text: str) -> list[str]:
    """Return Pythia's settings for the beams of the <init> element."""
    match = re.search(r"(?m)^\s*<init(?:\s[^>]*)?>\s*(\S+)\s+(\S+)\s+(\S+)\s+(\S+)", lhe_text)
    if not match:
        raise InputError("has no <init> element, which states the beams")
    values = zip(("idA", "idB", "eA", "eB"), match.groups(), strict=True)
    return ["Beams:frameType = 2", *(f"Beams:{name} = {value}" for name, value in values)]


def _make_block(header: str, events: list[str]) -> EventBlock:
    return EventBlock("".join([header.lstrip(), *events, _CLOSING_TAG, "\n"]), len(events))


def _extract_event(record: str) -> str:
    """Validate the <event> element at the start of `record`, and return it."""
    event, closing_tag, remainder = record.partition("</event>")
    if not closing_tag:
        raise InputError("is truncated: </event> is missing")
    if "<init>" in remainder:
        raise InputError("is followed by a second header; pass concatenated files separately")
    header, *lines = [line.split() for line in event.splitlines()[1:] if line.strip()] or [[]]
    try:
        particle_count = int(header[0])
        numbers = [float(token) for line in (header, *lines[:particle_count]) for token in line]
        is_valid = len(numbers) == 6 + 13 * particle_count
    except ValueError, IndexError:
        is_valid = False
    if not is_valid:
        raise InputError("is malformed: expected a line of 6 numbers, then one of 13 per particle")
    if not all(map(isfinite, numbers)):
        raise InputError("contains a number that is not finite")
    return f"{event}{closing_tag}\n"
