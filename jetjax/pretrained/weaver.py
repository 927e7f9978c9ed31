"""Building a trained tagger from weaver's weights."""

from collections.abc import Sequence
from pathlib import Path

from jetjax.io.formats import wrap_decode_errors
from jetjax.pretrained.torch_state import read_state_dict
from jetjax.pretrained.weaver_weights import (
    Arrays,
    ConvertedWeights,
    convert_state_dict,
    has_legacy_attention,
)
from jetjax.taggers import Tagger
from jetjax.taggers.domain import Domain
from jetjax.taggers.model import Model
from jetjax.taggers.trained import TrainedTagger
from jetjax.tasks import AnyTask, BinaryClassification, MulticlassClassification

JETCLASS_CLASSES = ("QCD", "Hbb", "Hcc", "Hgg", "H4q", "Hqql", "Zqq", "Wqq", "Tbqq", "Tbl")
JETCLASS_RADIUS = 0.8


def read_weights(
    path: Path, list_names: Sequence[str] = ("pf",), interleave_heads: bool | None = None
) -> tuple[ConvertedWeights, bool]:
    """Read a PyTorch state dict of weaver's ParticleNet or ParT.

    Returns:
        The weights, and whether they are from weaver 0.4 or older, for which `interleave_heads`
        defaults to true.
    """
    state = read_state_dict(path)
    is_legacy = has_legacy_attention(state)
    interleave_heads = is_legacy if interleave_heads is None else interleave_heads
    with wrap_decode_errors("weaver's weights"):  # NumPy raises on an array of an unexpected shape
        return convert_state_dict(state, list_names, interleave_heads), is_legacy


def make_classification_task(classes: tuple[str, ...]) -> AnyTask:
    """Return the binary or multiclass classification task for `classes`."""
    return (
        BinaryClassification(classes)
        if len(classes) == 2
        else MulticlassClassification(classes).select_background(None)
    )


def build_trained_tagger(
    tagger: Tagger, arrays: Arrays, task: AnyTask, domain: Domain
) -> TrainedTagger:
    """Return `tagger` with the weights `arrays`, which are keyed by dotted path in its net."""
    model = Model.create_abstract(tagger, task=task)
    model.load_weights({f"net-{name.replace('.', '-')}": x for name, x in arrays.items()})
    return TrainedTagger(model, domain)
