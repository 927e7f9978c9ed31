"""The registry of named taggers. The parameters of each factory are the tagger's options."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jetjax.errors import check_choice
from jetjax.taggers import clouds, dense, images, jetclass, lgatr, pairs
from jetjax.taggers.declared_inputs import OPTION_NAMES
from jetjax.taggers.options import convert_options
from jetjax.taggers.tagger import Tagger

TAGGERS: dict[str, Callable[..., Tagger]] = {
    "nbody": dense.define_nbody,
    "cnn": images.define_cnn,
    "cnn1": images.define_cnn1,
    "2pcnn": pairs.define_2pcnn,
    "2pcnn-full": pairs.define_2pcnn_full,
    "tjet": dense.define_tjet,
    "2pcnn-plus": pairs.define_2pcnn_plus,
    "efp": dense.define_efp,
    "pfn": clouds.define_pfn,
    "efn": clouds.define_efn,
    "transformer": clouds.define_transformer,
    "particlenet": jetclass.define_particlenet,
    "part": jetclass.define_part,
    "lgatr": lgatr.define_lgatr,
}
# Rarely set options, which a run records only if they are set, so that stored runs can resume.
_OMITTED_AT_DEFAULT = {
    *OPTION_NAMES,
    "collection_lengths",
    "use_counts",
    "head_activation",
    "remove_self_pair",
    "precise_pair_mass",
    "block_ids_with_attn_mask",
    "activation",
    "version",
    "pair_embedding",
}


def get_option_names(name: str) -> list[str]:
    """Return the names of the options that the tagger `name` accepts."""
    check_choice("tagger", name, TAGGERS)
    return list(inspect.signature(TAGGERS[name]).parameters)


def named_tagger(name: str, **options: Any) -> Tagger:
    """Return the definition of a built-in tagger.

    Args:
        name: the tagger's name, such as "pfn" or "particlenet".
        options: the tagger's options, such as `m=5` for "nbody". Strings are converted to each
            option's type.

    Returns:
        A `Tagger`, which can be modified with `dataclasses.replace`. Its `options` include the
        defaults.

    >>> named_tagger("nbody", m=4).options
    {'m': 4, 'mass': True}
    """
    check_choice("tagger", name, TAGGERS)
    all_options = convert_options(TAGGERS[name], name, options)
    parameters = inspect.signature(TAGGERS[name]).parameters
    for key in _OMITTED_AT_DEFAULT & all_options.keys():
        if all_options[key] == parameters[key].default:
            del all_options[key]
    tagger = TAGGERS[name](**all_options)  # its `options` are defaults that depend on other options
    return replace(tagger, name=name, options=all_options | tagger.options)
