"""The cost of pile-up in `generate`, and of its mitigation on whole events."""

import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import jax
import numpy as np

import jetjax
from benchmarks.harness import make_row, register_case, time_best, time_once
from jetjax import features
from jetjax.simulation import pileup, pythia, recipe

JET_COUNT = 500  # one task, so that the time includes its share of Pythia's initialization
EVENT_COUNT = 16


@register_case("pileup_generate", "cms", "none")
def time_generation(detector):
    with tempfile.TemporaryDirectory() as directory:

        def generate(name, jet_count, count):
            out = Path(directory, name)
            jetjax.generate("top", jet_count, out, detector=detector, pileup=count, workers=1)

        generate("warm", 1, 1)
        clean_seconds = time_once(partial(generate, "clean", JET_COUNT, 0))
        seconds = time_once(partial(generate, "pileup", JET_COUNT, 50))
    work = f"generate, pile-up 50, detector {detector}"
    yield make_row(work, seconds, "jetjax without pile-up", clean_seconds, count=JET_COUNT)


def generate_padded_events(count, padded_length):
    """Return the first `padded_length` generator particles of top events with pile-up."""
    settings = recipe.load_recipe("top").pythia
    (events,) = islice(pythia.generate_events(settings, 1, EVENT_COUNT), 1)
    overlay = pileup.PileupOverlay(pileup.build_minimum_bias_settings(settings), count, 1)
    particles = overlay.add_pileup(events).particles
    bounds = np.searchsorted(particles.event, np.arange(EVENT_COUNT + 1))
    rows = bounds[:-1, None] + np.arange(padded_length)
    mask = rows < bounds[1:, None]
    padded = particles[np.where(mask, rows, 0)]
    return jetjax.Jets.from_p4(padded.p4, mask=mask, charge=padded.charge, vertex=padded.vertex)


@register_case("pileup_features", 2048, 16_384)
def time_mitigation(padded_length):
    events = jax.device_put(generate_padded_events(padded_length / 110, padded_length))
    for function in (features.soft_killer, features.charged_hadron_subtraction, features.puppi):
        cold = time_once(partial(function, events))
        seconds = time_best(partial(function, events))
        work = f"{function.__name__}, {padded_length:,} particles"
        yield make_row(work, seconds, per="event", count=EVENT_COUNT, cold=cold)
