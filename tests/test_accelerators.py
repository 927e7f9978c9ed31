"""Properties of the programs that accelerators get, lowered on a CPU."""

from collections import Counter
from functools import partial

import jax
import numpy as np
import optax
import pytest
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_allclose

import jetjax
from jetjax._compile import block_shapes, target_platform
from jetjax.data.blocks import make_abstract_block_factory
from jetjax.diagnostics.check_cases import FEATURES, build_default_tagger, build_random_model
from jetjax.evaluation.saliency import saliency
from jetjax.taggers import TAGGERS
from jetjax.training.dispatch import Dispatcher
from jetjax.training.steps import build_algorithm
from tests.dispatches import iterate_dispatches
from tests.small_taggers import define_small_tagger, make_untrained_tagger
from tests.toys import make_toy_jets, make_toy_sample

JETS = make_toy_jets(4)
HAVE_ONE_PASS_AXES = ("telescoping", "tjet")  # whose unused iterations are skipped, ten at a time
LARGE_SAMPLE = jetjax.Sample(make_toy_jets(2, slots=256))[np.arange(100_000) % 2]


def iterate_equation_paths(jaxpr, parents=()):
    """Yield each primitive that an accelerator runs, after its enclosing loops and branches."""
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
        if platforms := equation.params.get("branches_platforms"):
            name, inner = "", [inner[platforms.index(None)]]
        path = (*parents, f"scan of {equation.params['length']}" if name == "scan" else name)
        yield path
        for subjaxpr in inner:
            yield from iterate_equation_paths(
                subjaxpr, path if name in ("while", "scan", "cond") else parents
            )


@pytest.mark.parametrize("name", [*FEATURES, *TAGGERS])
def test_accelerator_programs_have_no_cpu_workarounds(name, monkeypatch):
    attention_calls, attend = [], jax.nn.dot_product_attention
    monkeypatch.setattr(
        "jax.nn.dot_product_attention", lambda *x: attention_calls.append(1) or attend(*x)
    )
    traced = jax.jit(
        FEATURES[name] if name in FEATURES else make_untrained_tagger(name).logit
    ).trace(JETS)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "xla_cpu" not in text
        assert ("stablehlo.convolution" in text) == name.startswith("cnn")
    assert bool(attention_calls) == (name in ("transformer", "part", "lgatr"))
    path_counts = Counter(iterate_equation_paths(traced.jaxpr))
    assert any("cond" in path for path in path_counts) == (name in HAVE_ONE_PASS_AXES)
    # The only loop of unknown length is the clustering's, with 16 iterations per condition.
    unknown = {path: count for path, count in path_counts.items() if path[-1] == "while"}
    assert unknown in ({}, {("while",): 1})
    assert bool(unknown) == (("while", "scan of 16") in path_counts)
    if name.startswith("2pcnn"):
        assert all(
            len(path) == 1 for path in path_counts if "dot_general" in path or "argmax" in path
        )


def measure_memory(lowered):
    memory = lowered.compile().memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def lower_training(model, optimizer, sample, batch_size, step_count=1, bfloat16=False):
    """Return the lowered training function of one device, and its arguments."""
    algorithm = build_algorithm(model, optimizer, batch_size, bfloat16=bfloat16)
    batches, _ = next(iterate_dispatches(sample, batch_size, step_count, device_count=1))
    arguments = algorithm.init(), batches, np.int32(1)
    return Dispatcher(algorithm, jax.devices()[:1]).train.lower(*arguments), arguments


def measure_training_memory(tagger, model):
    jets = make_toy_jets(2, slots=512).map_constituents(lambda x: x[:, :256])  # no padding
    sample = jetjax.Sample(jets, np.arange(2))[np.arange(2048) % 2]
    step_count = len(sample) // tagger.batch_size
    lowered, _ = lower_training(
        model, tagger.optimizer(1e-3), sample, tagger.batch_size, step_count
    )
    return measure_memory(lowered)


def measure_block_memory(function):
    """Return the bytes for one block of the size that `compute` would choose."""
    block_size = block_shapes._choose_block_size(function, LARGE_SAMPLE, 256)
    return measure_memory(
        jax.jit(function).lower(make_abstract_block_factory(LARGE_SAMPLE)(block_size, 256))
    )


def mark_case(*case):
    is_quick = case == ("published", "scores", "gpu")
    is_in_ci = case == ("2pcnn-full", "trains", "gpu")
    mark = pytest.mark.slow if is_in_ci else pytest.mark.release
    return pytest.param(*case, marks=[] if is_quick else mark)


# The largest tagger of each architecture. A CPU runs the others in small microbatches.
PAIRWISE_TAGGERS = "2pcnn-full", "particlenet", "part"
LARGEST_TAGGERS = *PAIRWISE_TAGGERS, "cnn1", "2pcnn-plus", "efp", "pfn", "published", "lgatr"


@pytest.mark.parametrize(
    ("name", "work", "platform"),
    [
        *(
            mark_case(x, work, "gpu")
            for x in LARGEST_TAGGERS
            for work in ("trains", "scores", "explains")
        ),
        *(mark_case(x, work, "cpu") for x in PAIRWISE_TAGGERS for work in ("trains", "explains")),
    ],
)
def test_tagger_fits_in_12_gb_at_256_constituents(name, work, platform, monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: platform)
    if name in ("published", "lgatr"):
        tagger = jetjax.named_tagger(name.replace("published", "transformer"), size="published")
    else:
        tagger = build_default_tagger(name)
    model = build_random_model(tagger)
    with target_platform(platform):
        if work == "trains":
            required_bytes = measure_training_memory(tagger, model)
        else:
            trained = jetjax.TrainedTagger(model)
            required_bytes = measure_block_memory(
                trained.logit if work == "scores" else partial(saliency, trained)
            )
    print(f"{required_bytes / 1e9:.2f} GB")
    assert 1e5 < required_bytes < 12e9


def test_block_size_scales_with_device_memory(monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    block_sizes, functions = [], (jetjax.features.pairs, jetjax.features.angularity)
    for budget in (2**30, 2**32):
        monkeypatch.setattr(
            "jetjax._kernels.memory.get_memory_budget", lambda budget=budget: budget
        )
        block_sizes += [block_shapes._choose_block_size(x, LARGE_SAMPLE, 256) for x in functions]
    assert block_sizes[2] == 4 * block_sizes[0] < block_sizes[1]


def test_blocks_are_filled_across_shards():
    shards, rows = [jetjax.Sample(make_toy_jets(100, seed=n)) for n in range(10)], []

    def count_rows(jets):
        rows.extend([] if isinstance(jets.p4, jax.core.Tracer) else [len(jets)])
        return jets.pt

    jetjax.compute(count_rows, jetjax.Sample.concatenate(shards))
    assert 1000 <= sum(rows) < 1000 + rows[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformer", "particlenet", "part", "lgatr"])
def test_bfloat16_applies_only_to_matrix_products(name):
    sample = make_toy_sample(8)
    model, losses = build_random_model(define_small_tagger(name)), []
    for bfloat16 in (False, True):
        with target_platform("cuda"):
            lowered, arguments = lower_training(model, optax.sgd(0.1), sample, 8, bfloat16=bfloat16)
        lines = [x for x in lowered.as_text().splitlines() if "bf16" in x]
        assert any("dot_general" in x for x in lines) == bfloat16
        assert not any(f"stablehlo.{x} " in line for line in lines for x in ("log", "sqrt"))
        assert all(x.dtype != "bfloat16" for x in jax.tree.leaves(lowered.out_info))
        if name == "transformer":
            losses.append(lowered.compile()(*arguments)[1])
    if losses:
        assert losses[0] != losses[1]
        assert_allclose(*losses, rtol=0.03)
