"""A reader for weaver's data configs, which gives a tagger's options and its classes."""

import re
from itertools import permutations
from math import inf, isfinite
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import yaml

from jetjax.errors import InputError
from jetjax.features.jetclass import FORMULAS, Variable, format_variables
from jetjax.features.named_columns import JETCLASS_PREFIX
from jetjax.io.formats import detect_format, wrap_decode_errors
from jetjax.pretrained.weaver_variables import VariableTranslator

_MAX_BYTES = 2**20
_GROUP_ROLES = {"points", "features", "vectors", "mask"}
# The pattern of the unscaled variables of each input group other than "features".
_FIXED_GROUPS = {
    "points": (r"\S*\b(deta|etarel) \S*\b(dphi|phirel)", "the offsets in eta and phi"),
    "vectors": (r"(\w+\.|)px \1py \1pz \1energy", "px, py, pz and energy"),
    "mask": (r"ones_like\(.*\)", "ak.ones_like of a branch"),
}


class _Scaling(msgspec.Struct):
    """The preprocessing of a variable. If `center` is None, weaver neither scales nor clips."""

    center: float | Literal["auto"] | None = None
    scale: float = 1.0
    min: float = -5.0
    max: float = 5.0


class _InputGroup(msgspec.Struct):
    length: Annotated[int, msgspec.Meta(ge=1)]
    vars: Annotated[
        list[str | Annotated[list[str | float | None], msgspec.Meta(min_length=1, max_length=6)]],
        msgspec.Meta(min_length=1),
    ]


class _Preprocess(msgspec.Struct):
    method: str = "manual"
    params: dict[str, _Scaling] | None = None


class _Labels(msgspec.Struct):
    type: str
    value: list[str] | dict[str, str]


class _ConfigFile(msgspec.Struct):
    inputs: dict[str, _InputGroup]
    labels: _Labels
    new_variables: dict[str, str | float] | None = None
    preprocess: _Preprocess | None = None


class ParticleList(NamedTuple):
    """The inputs from the constituents, or from one collection.

    Attributes:
        name: the prefix of its input groups, such as "pf" or "sv".
        length: the maximum number of entries per jet.
        variables: its features. The name of each is an expression.
    """

    name: str
    length: int
    variables: tuple[Variable, ...]


class WeaverConfig(NamedTuple):
    """The inputs and classes that a net was trained on.

    Attributes:
        lists: the constituents, and then each collection.
        labels: weaver's names of the classes, in the order of the net's outputs.
        positive_class: of two classes defined from a label of 0 or 1, the one with label 1.
    """

    lists: tuple[ParticleList, ...]
    labels: tuple[str, ...]
    positive_class: str | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the net's outputs."""
        return tuple(map(_strip_label_prefix, self.labels))

    @property
    def tagger_options(self) -> dict[str, Any]:
        """The options that declare these inputs to ParticleNet or ParT."""
        particles, *collections = self.lists
        named = [x._replace(name=x.name.removeprefix(JETCLASS_PREFIX)) for x in particles.variables]
        is_jetclass = all(
            x.name in FORMULAS and x != original
            for x, original in zip(named, particles.variables, strict=True)
        )
        declared = collections if is_jetclass else self.lists
        collections.sort()
        return {
            "inputs": format_variables(named) if is_jetclass else "",
            "particles": particles.length,
            "extra_inputs": tuple(_format_input(x) for group in declared for x in group.variables),
            "collections": tuple(x.name for x in collections),
            "collection_lengths": tuple(x.length for x in collections),
        }


def _format_input(variable: Variable) -> str:
    """Return the entry of `extra_inputs`. As in weaver, NaN becomes 0 after the scaling."""
    expression, centre, scale, low, high = variable
    if variable != Variable(expression):
        expression = f"clip((({expression}) - {centre}) * {scale}, {low}, {high})"
        expression = re.sub(r"(?<=[ -])inf(?=[,)])", "np.inf", expression)
    return f"nan_to_num({expression}):number:0.0:1.0"


def read_config(path: Path) -> WeaverConfig:
    """Read a YAML data config, or raise `InputError` if it has unsupported inputs."""
    if detect_format(path) != "text" or path.stat().st_size > _MAX_BYTES:
        raise InputError("is not a weaver data config, which is a YAML file of under 1 MB")
    with wrap_decode_errors("YAML"):
        content = yaml.safe_load(path.read_bytes())
    try:
        file = msgspec.convert(content, _ConfigFile)
        lists = _parse_lists(file)
    except msgspec.ValidationError as error:
        raise InputError(f"is not a weaver data config: {error}") from error
    return WeaverConfig(lists, _parse_labels(file.labels), _find_positive_class(file))


def _parse_lists(file: _ConfigFile) -> tuple[ParticleList, ...]:
    """Return the constituents, which are "pf" or else the first list, and then the others."""
    groups: dict[str, dict[str, _InputGroup]] = {}
    for group_name, group in file.inputs.items():
        name, _, role = group_name.rpartition("_")
        groups.setdefault(name, {})[role] = group
    for roles in groups.values() or [{}]:
        has_one_length = len({group.length for group in roles.values()}) == 1
        if not (has_one_length and {"features", "mask"} <= roles.keys() <= _GROUP_ROLES):
            raise InputError(
                f"has the inputs {', '.join(file.inputs)}, but each particle list must have "
                "features and a mask, and may have points and vectors, all of one length"
            )
    first, *others = sorted(groups, key=lambda name: name != "pf")
    return tuple(_parse_list(x, groups[x], x != first, file) for x in (first, *others))


def _parse_list(
    name: str, groups: dict[str, _InputGroup], is_collection: bool, file: _ConfigFile
) -> ParticleList:
    # All branches of a list share the prefix of its coordinates, such as "pfcand_".
    entry = (groups.get("vectors") or groups.get("points") or groups["mask"]).vars[0]
    prefix = str(entry if isinstance(entry, str) else entry[0]).partition("_")[0] + "_"
    translator = VariableTranslator(
        file.new_variables or {}, prefix, name if is_collection else None
    )
    variables = {role: _parse_variables(x, file, translator) for role, x in groups.items()}
    for role in _FIXED_GROUPS.keys() & variables.keys():
        pattern, description = _FIXED_GROUPS[role]
        names = " ".join(x.name for x in variables[role])
        is_scaled = any(x != Variable(x.name) for x in variables[role])
        if is_scaled or not re.fullmatch(pattern, names):
            raise InputError(f"{name}_{role} must be {description}, unscaled; got {names[:80]}")
    return ParticleList(name, groups["features"].length, variables["features"])


def _parse_variables(
    group: _InputGroup, file: _ConfigFile, translator: VariableTranslator
) -> tuple[Variable, ...]:
    preprocess = file.preprocess or _Preprocess()
    defaults = {"center": "auto"} if preprocess.method.lower().startswith("auto") else {}
    variables = []
    for entry in group.vars:
        name, *numbers = [entry] if isinstance(entry, str) else entry
        expression = translator.translate_variable(str(name))
        inline_scaling = defaults | dict(zip(_Scaling.__struct_fields__, numbers, strict=False))
        fitted_scaling = (preprocess.params or {}).get(str(name))
        scaling = fitted_scaling or msgspec.convert(inline_scaling, _Scaling, strict=False)
        if scaling.center == "auto":
            raise InputError(f"does not give the scaling of {name}; give weaver's .auto.yaml file")
        if scaling.center is None:
            variables.append(Variable(expression, 0.0, 1.0, -inf, inf))
        elif isfinite(scaling.center * scaling.scale) and scaling.min < scaling.max:
            variables.append(
                Variable(expression, scaling.center, scaling.scale, scaling.min, scaling.max)
            )
        else:
            raise InputError(
                f"the scaling of {name} must be finite with min < max, not "
                f"center={scaling.center}, scale={scaling.scale}, "
                f"min={scaling.min}, max={scaling.max}"
            )
    return tuple(variables)


def _parse_labels(labels: _Labels) -> tuple[str, ...]:
    if labels.type != "simple" or not isinstance(labels.value, list):
        raise InputError(f"its labels are of type {labels.type!r}, but only 'simple' is supported")
    names = tuple(map(_strip_label_prefix, labels.value))
    if len(names) < 2 or len(set(names)) < len(names):
        raise InputError(f"its labels must name two or more classes, each once, not {labels.value}")
    return tuple(labels.value)


def _strip_label_prefix(label: str) -> str:
    return label.removeprefix("label_").removeprefix("jet_is")


def _find_positive_class(file: _ConfigFile) -> str | None:
    """Of two classes defined as `X` and `1 - X`, or `X == 1` and `X == 0`, return the former."""
    if len(file.labels.value) != 2:
        return None
    definitions = file.new_variables or {}
    formulas = {x: str(definitions.get(x, x)).replace(" ", "") for x in file.labels.value}
    for (label, formula), (_, other_formula) in permutations(formulas.items()):
        complements = [f"1-{formula}", f"1-{label}"]
        if formula.endswith("==1"):
            complements.append(f"{formula.removesuffix('==1')}==0")
        if other_formula in complements:
            return _strip_label_prefix(label)
    return None
