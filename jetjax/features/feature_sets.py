"""The named feature sets of `write_features`, and the parsing of their options."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from jetjax import features, kinematics
from jetjax.data.jets import Jets
from jetjax.errors import InputError, check_choice, prefix_errors
from jetjax.features.cms_columns import compute_tau_columns
from jetjax.features.images import get_default_pixels

Columns = dict[str, Any]

# Sentinels for the defaults that depend on the data or on the command's arguments.
_JET_RADIUS, _DEFAULT_PIXELS, _COMMAND_M = object(), object(), object()
_OPTION_TYPES = {
    "channels": tuple[str, ...],
    "pixels": int,
    "m": int,
}  # not inferable from defaults
_POSITIVE_OPTIONS = ("radius", "r0", "pixels", "bins")
_ANGULARITY_EXPONENTS = {
    "lha": (1, 0.5),
    "width": (1, 1),
    "thrust": (1, 2),
    "ptd2": (2, 0),
    "multiplicity": (0, 0),
}


class FeatureSet(NamedTuple):
    """A named group of output columns.

    Attributes:
        columns: maps jets and options to the columns.
        feature: the function whose parameters and defaults define the set's options.
        defaults: overrides of those defaults.
        fixed: the parameters of `feature` that are not options.
    """

    columns: Callable[..., Columns]
    feature: Callable[..., Any]
    defaults: Mapping[str, Any] = {}
    fixed: tuple[str, ...] = ()


def _compute_nbody_columns(jets: Jets, m: int, betas: tuple[float, ...], **options: Any) -> Columns:
    values = features.nbody_basis(jets, m, betas, **options).T
    if len(set(betas)) < 3:
        raise InputError(f"`betas` must be three distinct numbers, got {betas}")
    return dict(zip(features.nbody_names(m, betas), values, strict=True))


def _compute_telescoping_columns(jets: Jets, **options: Any) -> Columns:
    values = features.telescoping(jets, **options).T
    return dict(zip(features.telescoping_names(), values, strict=True))


def _make_groomer_set(prefix: str, groomer: Callable[..., Jets]) -> FeatureSet:
    def compute_columns(jets: Jets, **options: Any) -> Columns:
        groomed = groomer(jets, **options)
        quantities = {"pt": groomed.pt, "mass": groomed.mass, "nparticles": groomed.multiplicity}
        return {f"{prefix}_{name}": values for name, values in quantities.items()}

    return FeatureSet(compute_columns, groomer)


def _compute_subjet_columns(
    jets: Jets, radius: float = 0.2, algorithm: Any = "kt", pt_min: float = 20.0, max_jets: int = 4
) -> Columns:
    """Return the number of subjets, and the kinematics of the `max_jets` hardest."""
    subjets = features.inclusive_jets(jets, radius, algorithm, pt_min, max_jets, drop_softer=True)
    columns = {"nsubjets": subjets.per_jet["jets_found"][:, 0]}
    for name in ("pt", "eta", "phi", "mass"):
        for number, values in enumerate(getattr(subjets, name).T, start=1):
            columns[f"subjet{number}_{name}"] = values
    return columns


def _compute_exclusive_columns(jets: Jets, n: int, **options: Any) -> Columns:
    subjets = features.exclusive_subjets(jets, n, **options)
    quantities = {x: getattr(kinematics, x)(subjets.p4) for x in ("pt", "eta", "phi")}
    quantities |= {"energy": subjets.p4[..., 3], "mass": features.subjet_masses(jets, subjets)}
    return {
        f"exclusive{number}_{name}": values
        for name, array in quantities.items()
        for number, values in enumerate(array.T, start=1)
    }


def _compute_scale_columns(jets: Jets, normalize: bool, **options: Any) -> Columns:
    scales = features.merging_scales(jets, normalize=normalize, **options)
    symbol = "y" if normalize else "d"
    return {f"{symbol}{k}{k + 1}": values for k, values in enumerate(scales.T, start=1)}


def _compute_efp_columns(jets: Jets, degree: int, beta: float, connected: bool) -> Columns:
    values = features.efps(jets, degree, beta, connected).T
    return dict(zip(features.efp_names(degree, connected), values, strict=True))


def _make_histogram_set(correlator: Callable[..., Any]) -> FeatureSet:
    def compute_columns(
        jets: Jets,
        bins: int = 30,
        low: float = 0.001,
        high: float = 1.0,
        tracks: bool = False,
        smoothing: float | None = None,
    ) -> Columns:
        if not 0 < low < high:
            raise InputError(f"`low` must be between 0 and `high`, got low={low}, high={high}")
        edges = np.geomspace(low, high, bins + 1)
        return {correlator.__name__: correlator(jets, edges, tracks, smoothing)}

    return FeatureSet(compute_columns, compute_columns)


def _compute_correlator_columns(jets: Jets, **options: Any) -> Columns:
    return features.correlators(jets, **options)._asdict()


def _compute_angularity_columns(
    jets: Jets, kappa: float | None, beta: float | None, **options: Any
) -> Columns:
    """Return the five angularities of arXiv:1704.03878, or the one with `kappa` and `beta`."""
    exponents: Mapping[str, tuple[float, float]] = _ANGULARITY_EXPONENTS
    if kappa is not None or beta is not None:
        exponents = {"angularity": (1 if kappa is None else kappa, 1 if beta is None else beta)}
    return {
        name: features.angularity(jets, float(pt_exponent), float(angle_exponent), **options)
        for name, (pt_exponent, angle_exponent) in exponents.items()
    }


def _compute_charge_columns(jets: Jets, kappa: tuple[float, ...]) -> Columns:
    return {f"charge_kappa{x:g}": features.jet_charge(jets, x) for x in kappa}


def _compute_lund_columns(jets: Jets) -> Columns:
    lund = features.lund(jets)
    return {f"lund_{x}": (getattr(lund, x), lund.mask) for x in ("delta", "kt", "z")}


def _compute_lund_tree_columns(jets: Jets, **options: Any) -> Columns:
    fields = features.lund_tree(jets, **options)._asdict()
    mask = fields.pop("mask")
    return {f"lund_tree_{name}": (values, mask) for name, values in fields.items()}


def _make_single_column_set(name: str, feature: Callable[..., Any], **defaults: Any) -> FeatureSet:
    return FeatureSet(lambda jets, **options: {name: feature(jets, **options)}, feature, defaults)


FEATURE_SETS = {
    "nbody": FeatureSet(_compute_nbody_columns, features.nbody_basis, {"m": _COMMAND_M}),
    "nsubjettiness": FeatureSet(compute_tau_columns, features.nsubjettiness, fixed=("n",)),
    "image": _make_single_column_set(
        "image", features.image, pixels=_DEFAULT_PIXELS, radius=_JET_RADIUS
    ),
    "telescoping": FeatureSet(
        _compute_telescoping_columns, features.telescoping, {"radius": _JET_RADIUS}
    ),
    "soft_drop": _make_groomer_set("sd", features.soft_drop),
    "trim": _make_groomer_set("trimmed", features.trim),
    "filter": _make_groomer_set("filtered", features.filter),
    "subjets": FeatureSet(_compute_subjet_columns, _compute_subjet_columns),
    "exclusive_subjets": FeatureSet(
        _compute_exclusive_columns, features.exclusive_subjets, {"n": 2}
    ),
    "merging_scales": FeatureSet(_compute_scale_columns, features.merging_scales),
    "efps": FeatureSet(_compute_efp_columns, features.efps),
    "eec": _make_histogram_set(features.eec),
    "e3c": _make_histogram_set(features.e3c),
    "correlators": FeatureSet(_compute_correlator_columns, features.correlators),
    "angularities": FeatureSet(
        _compute_angularity_columns,
        features.angularity,
        {"kappa": None, "beta": None, "r0": _JET_RADIUS},
    ),
    "charge": FeatureSet(_compute_charge_columns, features.jet_charge, {"kappa": (0.3, 0.5, 1.0)}),
    "lund": FeatureSet(_compute_lund_columns, features.lund),
    "lund_image": _make_single_column_set("lund_image", features.lund_image),
    "lund_tree": FeatureSet(_compute_lund_tree_columns, features.lund_tree),
    "cms": FeatureSet(features.cms, features.cms),
}


class FeatureRequest(NamedTuple):
    """The name of a feature set, and the options that the user provided."""

    name: str
    provided_options: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> FeatureRequest:
        """Parse text such as "soft_drop:z_cut=0.2,beta=1".

        >>> FeatureRequest.parse("nbody: m=4, axes=wta, betas=[0.5, 1, 3]").provided_options
        {'m': 4, 'axes': 'wta', 'betas': (0.5, 1.0, 3.0)}
        """
        name, _, options_text = (part.strip() for part in str(text).partition(":"))
        check_choice("feature set", name, FEATURE_SETS)
        defaults, options = _get_defaults(name), {}
        with prefix_errors(f"feature set {name}"):
            for entry in filter(None, re.split(r"[,:]\s*(?=[\w-]+\s*=)", options_text)):
                key, _, value = (part.strip() for part in entry.partition("="))
                key = key.replace("-", "_")
                if key not in defaults or key in options or not value:
                    raise InputError(
                        f"invalid option {entry!r}; specify each option once, as "
                        f"{name}:OPTION=VALUE; valid options: {', '.join(defaults) or 'none'}"
                    )
                options[key] = _parse_value(key, value, defaults[key])
        return cls(name, options)

    @property
    def suffix(self) -> str:
        """The suffix that distinguishes this set's columns from earlier ones of the same name."""
        parts = [f"_{key}{_format_value(value)}" for key, value in self.provided_options.items()]
        return "".join(parts) or f"_{self.name}"

    def resolve_options(self, m: int, radius: float | None) -> dict[str, Any]:
        """Return the value of every option, with the sentinel defaults resolved."""
        options = _get_defaults(self.name) | self.provided_options
        for key, value in options.items():
            if value is _COMMAND_M:
                options[key] = m
            elif value is _JET_RADIUS:
                if radius is None:
                    raise InputError(
                        f"does not state its jet radius, which the feature set {self.name} needs; "
                        "specify `radius`"
                    )
                options[key] = radius
        if options.get("pixels") is _DEFAULT_PIXELS:
            options["pixels"] = get_default_pixels(options["radius"])
        return options


def _get_defaults(set_name: str) -> dict[str, Any]:
    _, feature, overrides, fixed = FEATURE_SETS[set_name]
    _, *parameters = inspect.signature(feature).parameters.values()
    return {
        parameter.name: overrides.get(parameter.name, parameter.default)
        for parameter in parameters
        if parameter.name not in (*fixed, "tree")
    }


def _infer_type(key: str, default: Any) -> Any:
    if key in _OPTION_TYPES:
        return _OPTION_TYPES[key]
    if isinstance(default, tuple):
        return tuple[float, ...] if key == "kappa" else tuple[(float,) * len(default)]  # type: ignore[misc]
    return type(default) if isinstance(default, bool | int | str) else float


def _parse_value(key: str, text: str, default: Any) -> Any:
    """Convert `text` to the type of `default`. Brackets and quotes are optional."""
    value_type = _infer_type(key, default)
    tokens = [token.strip(" '\"") for token in text.strip("[]()").split(",")]
    value: Any
    try:
        if value_type is float:
            (value,) = map(float, tokens)
        elif value_type in (bool, int, str):
            (token,) = tokens
            value = msgspec.convert(token, value_type, strict=False)
        else:
            items = tokens if key == "channels" else [float(token) for token in tokens]
            value = msgspec.convert(items, value_type)
    except ValueError as error:
        raise InputError(f"invalid value {text!r} for {key}: {error}") from error
    numbers = [item for item in np.ravel(value).tolist() if not isinstance(item, str)]
    if not np.isfinite(numbers).all():
        raise InputError(f"{key} must be finite, got {text}")
    if key in _POSITIVE_OPTIONS and value <= 0:
        raise InputError(f"{key} must be positive, got {text}")
    return value


def _format_value(value: Any) -> str:
    items = np.ravel(value).tolist()
    return "_".join(f"{item:g}" if isinstance(item, float) else str(item) for item in items)
