"""Every named tagger, with options that make it compile quickly."""

import pytest

import jetjax
from jetjax.diagnostics.check_cases import build_default_tagger
from jetjax.taggers.model import Model
from jetjax.tasks import BinaryClassification

SMALL_OPTIONS = {
    "nbody": {"m": 3},
    "efp": {"degree": 3},
    "cnn": {"pixels": 33},
    "cnn1": {"pixels": 22},
    "2pcnn-plus": {"symmetric": True, "sums": True},
    "transformer": {"tracks": True},
    "particlenet": {"convolutions": [[6, 6], [8]], "neighbours": 4, "particles": 20},
    "part": {"widths": [8], "pair_widths": [4], "heads": 2, "layers": 1, "readouts": 1},
}
# Each shares its type of net with another tagger, or has quick tests of its own.
VARIANTS = "cnn1", "2pcnn-full", "2pcnn-plus", "efn", "tjet", "part", "lgatr"


def mark_variants_slow(names):
    """Return `names` as pytest parameters, of which `make test` runs one per type of net."""
    return [pytest.param(x, marks=pytest.mark.slow if x in VARIANTS else ()) for x in names]


def mark_variants_release(names):
    """Return `names` as pytest parameters, of which CI omits those that repeat a type of net."""
    variants = "cnn1", "2pcnn-full", "2pcnn-plus", "efn", "tjet", "efp"
    return [pytest.param(x, marks=pytest.mark.release if x in variants else ()) for x in names]


def define_small_tagger(name, **options):
    return build_default_tagger(name, **SMALL_OPTIONS.get(name, {}) | options)


def make_untrained_tagger(name):
    return jetjax.TrainedTagger(
        Model.initialize_compiled(define_small_tagger(name), (), 0, BinaryClassification())
    )
