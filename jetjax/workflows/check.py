"""`check`: compare this machine's devices with the reference implementations on the CPU."""

import threading
import timeit
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from importlib.metadata import version
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np
from joblib import cpu_count

from jetjax._compile import jax_compat, target_platform
from jetjax._runtime.files import PathLike, check_output_is_new, create_atomically, write_json
from jetjax._runtime.progress import log
from jetjax.diagnostics.check_cases import CheckCase, Devices, Outputs, Variant, iterate_cases
from jetjax.errors import check_choice


class Tolerance(NamedTuple):
    """The maximum relative error of any one jet."""

    value: float
    gradient: float


# A gradient's tolerance is larger, because it jumps whenever rounding switches a ReLU or changes a
# nearest neighbour. A zero or unrelated gradient has an error of 1 or more.
TOLERANCES = {
    "float32": Tolerance(1e-3, 1e-2),
    "tf32": Tolerance(2e-2, 0.3),
    "bfloat16": Tolerance(6e-2, 0.4),
}
_DEFAULT_MATMUL_PRECISIONS = {"cpu": "float32", "gpu": "tf32", "tpu": "bfloat16"}

_PERTURBATION_SIZE = 4e-6  # in ln pT, rapidity and azimuth: about 16 ulp of an azimuth

# Cases compile concurrently, but run on accelerators one at a time. Each may take half the device
# memory, and collectives deadlock if two threads launch them on the devices in different orders.
_ACCELERATOR_LOCK = threading.Lock()


class CheckResult(msgspec.Struct):
    """The result of one case at one precision.

    Attributes:
        kind: "feature", "scoring" or "training".
        precision: that of the matrix products, which selects the tolerance.
        compared_jet_count: the number of distinct jets whose reference outputs are stable.
        value_error, gradient_error: the maximum over those jets of the relative error. For
            training, the value is the loss and the gradient is with respect to the weights.
        seconds: the time per jet, gradient included.
        megabytes: the memory that the compiled program needs on one device.
        exception: the exception that the case raised, if any.
    """

    kind: str
    name: str
    padded_length: int
    precision: str
    agrees: bool = False
    compared_jet_count: int = 0
    value_error: float = inf
    gradient_error: float = inf
    seconds: float = 0.0
    megabytes: float = 0.0
    exception: str | None = None


class CheckReport(msgspec.Struct):
    """All results. `peak_megabytes` is the maximum over the devices, where JAX reports it."""

    agrees: bool
    devices: list[str]
    versions: dict[str, str]
    peak_megabytes: float | None
    findings: list[CheckResult]


class _Reference(NamedTuple):
    outputs: Outputs
    is_stable: np.ndarray


def check(json: PathLike | None = None, only: Collection[str] = ()) -> CheckReport:
    """Compare every feature, tagger and training step with its reference, on synthetic jets.

    The reference is each kernel's reference implementation, in full float32 on one CPU device. The
    devices run what they run in an analysis: their own kernels, features and scores in float32, and
    training at their default matmul precision (TF32 on a GPU), in bfloat16, and in full float32.

    Every jet must agree, in value and gradient, within the tolerance of that precision. A jet is
    excluded only if the reference's own outputs change under rounding-sized perturbations of it,
    as they do at a near-tie between two merges. Each result is logged as it completes.

    Args:
        json: a new file to write the report to.
        only: the names of the features and taggers to check. By default, all.

    Returns:
        The report. Its `agrees` is true if all of its `findings` agree.
    """
    if json is not None:
        check_output_is_new(Path(json))
    cases, devices = list(iterate_cases()), jax.local_devices()
    for name in only:
        check_choice("feature or tagger", name, dict.fromkeys(case.name for case in cases))
    cases = [case for case in cases if case.name in only or not only]
    with ThreadPoolExecutor(cpu_count()) as pool:
        runs = [run for runs in pool.map(partial(_run_case, devices), cases) for run in runs]
    # Timing waits until no thread is compiling.
    for result, measure_seconds in runs:
        if measure_seconds:
            result.seconds = measure_seconds()
    results = [result for result, _ in runs]
    memory_stats = filter(None, (device.memory_stats() for device in devices))
    report = CheckReport(
        all(result.agrees for result in results),
        [f"{device.platform}:{device.id} ({device.device_kind})" for device in devices],
        {"jetjax": version("jetjax"), "jax": jax.__version__},
        max((stats["peak_bytes_in_use"] / 1e6 for stats in memory_stats), default=None),
        results,
    )
    if json is not None:
        with create_atomically(Path(json)) as path:
            write_json(path, report)
    return report


def _run_case(
    devices: Devices, case: CheckCase
) -> list[tuple[CheckResult, Callable[[], float] | None]]:
    """Return the result at each precision, with a function that times it unless it raised."""
    precisions: dict[Variant, str] = {"default": "float32"}
    if case.kind == "training":
        default = _DEFAULT_MATMUL_PRECISIONS.get(devices[0].platform, "float32")
        precisions = {"default": default, "bfloat16": "bfloat16"}
        if default != "float32":  # a reduced precision's tolerance could hide a small logic error
            precisions["highest"] = "float32"
    runs, reference = [], None
    for variant, precision in precisions.items():
        result = CheckResult(case.kind, case.name, case.padded_length, precision)
        measure_seconds = None
        try:
            reference = reference or _compute_reference(case)
            measure_seconds = _compare_on_devices(case, variant, devices, reference, result)
        except Exception as error:  # one kernel's failure must not hide the other results
            log.debug("%s %s raised", case.kind, case.name, exc_info=True)
            result.exception = f"{type(error).__name__}: {error}"
        _log_result(result)
        runs.append((result, measure_seconds))
    return runs


def _compute_reference(case: CheckCase) -> _Reference:
    """Compute the reference outputs, and which jets retain them under small perturbations."""
    cpu, jets = jax.local_devices(backend="cpu")[0], case.make_jets()
    with jax.default_device(cpu), jax.default_matmul_precision("highest"), target_platform("plain"):
        program = case.build_program([cpu], "reference")
        arguments = program.make_arguments(jets)
        options = jax_compat.filter_compiler_options(jax_compat.UNOPTIMIZED_OPTIONS)
        executable = program.function.lower(*arguments).compile(options)
        outputs = program.compute_outputs(executable, arguments)
        is_stable = np.ones(len(jets), bool)
        # A mean of 1 moves the jet as a whole too. Of two opposite perturbations, one crosses a
        # nearby decision boundary unless both are parallel to it, so there are two such pairs.
        directions = np.random.default_rng(0).normal(1, 1, (2, 3, *jets.mask.shape))
        for shifts in _PERTURBATION_SIZE * np.concatenate([directions, -directions]):
            arguments = program.make_arguments(jets.shifted(*shifts))
            errors = _compute_errors(program.compute_outputs(executable, arguments), outputs)
            for jet_errors, tolerance in zip(errors, TOLERANCES["float32"], strict=True):
                is_stable &= jet_errors <= tolerance / 2
    return _Reference(outputs, is_stable)


def _compare_on_devices(
    case: CheckCase, variant: Variant, devices: Devices, reference: _Reference, result: CheckResult
) -> Callable[[], float]:
    """Fill in `result`, and return a function that measures the time per jet."""
    precision = jax.default_matmul_precision("highest") if variant == "highest" else nullcontext()
    with precision, target_platform(devices[0].platform):
        program = case.build_program(devices, variant)
        arguments = program.make_arguments(case.make_jets())
        executable = program.function.lower(*arguments).compile()
    with nullcontext() if jax.default_backend() == "cpu" else _ACCELERATOR_LOCK:
        outputs = program.compute_outputs(executable, arguments)
    errors = _compute_errors(outputs, reference.outputs)
    # A result that is not finite is an error even for an unstable jet.
    is_compared = np.resize(reference.is_stable, errors.shape[1]) | np.isinf(errors)
    max_errors = errors.max(axis=1, where=is_compared, initial=0)
    result.value_error, result.gradient_error = max_errors.tolist()
    result.compared_jet_count = int(reference.is_stable.sum())
    has_enough_jets = 4 * result.compared_jet_count >= case.jet_count
    result.agrees = has_enough_jets and bool((max_errors <= TOLERANCES[result.precision]).all())
    memory = executable.memory_analysis()
    sizes = memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.temp_size_in_bytes
    result.megabytes = sum(sizes) / 1e6

    def call_executable() -> Any:
        return jax.block_until_ready(executable(*arguments))

    return lambda: min(timeit.repeat(call_executable, number=1, repeat=2)) / program.batch_size


def _compute_errors(actual: Outputs, expected: Outputs) -> np.ndarray:
    """Return the relative errors of the values and of the gradients, with shape (2, rows).

    `actual` may hold several copies of the jets. A value is relative to its RMS over the jets. A
    gradient is relative to its own RMS, or to a tenth of that of all jets if that is larger. The
    error is infinite if either side is not finite, or if the reference is zero throughout.
    """
    values, gradients = (array.reshape(len(array), -1).astype(float) for array in expected)
    value_scale = np.hypot(_compute_rms(values, axis=0), 1e-3 * _compute_rms(values))
    gradient_scale = np.maximum(_compute_rms(gradients, axis=1), 0.1 * _compute_rms(gradients))
    with np.errstate(all="ignore"):
        differences = (
            (actual.values.reshape(-1, *values.shape) - values) / value_scale,
            (actual.gradients.reshape(-1, *gradients.shape) - gradients) / gradient_scale,
        )
        errors = np.stack([_compute_rms(difference, axis=2).ravel() for difference in differences])
    return np.where(np.isfinite(errors), errors, inf)


def _compute_rms(array: np.ndarray, axis: int | None = None) -> np.ndarray:
    return np.sqrt(np.mean(array**2, axis, keepdims=True))


def _log_result(result: CheckResult) -> None:
    details = result.exception or (
        f"value error {result.value_error:.1e}, gradient error {result.gradient_error:.1e}, "
        f"{result.compared_jet_count} jets"
    )
    title = f"{result.kind} {result.name}, padded length {result.padded_length}, {result.precision}"
    if result.agrees:
        log.info("%s: agrees (%s)", title, details)
    else:
        log.warning("%s: disagrees (%s)", title, details)
