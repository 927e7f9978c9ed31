import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jetjax

PACKAGE = Path(jetjax.__file__).parent
# In import order. A module belongs to the longest prefix of its name that is listed.
LAYERS = """
    errors settings kinematics expressions losses _runtime _compile data _kernels augment
    _compile.block_shapes _runtime.batching
    io _runtime.jobs simulation features nets metrics tasks taggers runs.record pretrained runs
    inputs evaluation plots evaluation.reports training exporters diagnostics workflows
    cli __main__ __init__
""".split()  # noqa: SIM905
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def iterate_imports(module):
    """Yield the modules of the package that `module` imports, at load time or later."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "jetjax":
            source = node.module.removeprefix("jetjax").removeprefix(".")
            for name in node.names:
                inner = f"{source}.{name.name}".removeprefix(".")
                yield inner if inner in MODULES else source


def get_layer_index(module):
    prefixes = [x for x in LAYERS if f"{module}.".startswith(f"{x}.")]
    return LAYERS.index(max(prefixes, key=len))


def test_modules_import_only_from_earlier_layers():
    for module in MODULES:
        for imported in iterate_imports(module):
            assert get_layer_index(imported) <= get_layer_index(module), (module, imported)


def test_only_workflows_import_simulation():
    for module in MODULES:
        if not module.startswith(("simulation", "workflows", "cli")):
            assert not any(x.startswith("simulation") for x in iterate_imports(module)), module


def test_each_workflow_module_defines_a_public_function():
    public_modules = {getattr(getattr(jetjax, x), "__module__", None) for x in jetjax.__all__}
    assert {f"jetjax.{x}" for x in MODULES if x.startswith("workflows.")} <= public_modules


def test_imports_have_no_cycle():
    graphlib.TopologicalSorter(
        {module: set(iterate_imports(module)) for module in MODULES}
    ).prepare()


def test_ragged_and_lazy_jets_are_private_to_data():
    for module, path in MODULES.items():
        if not module.startswith("data"):
            assert not re.search(
                r"RaggedJets|LazyJets|\._lazy|data\.(ragged|lazy)", path.read_text()
            ), module


def test_features_and_nets_do_not_mention_a_back_end():
    for module, path in MODULES.items():
        if module.startswith(("features", "nets")):
            words = r"\b(cpu|gpu|tpu|xla|accelerator|backend|platform_dependent|prevent_fusion)"
            assert not re.search(words, path.read_text(), re.IGNORECASE), module


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "jetjax.features, jetjax.nets, jetjax.train, jetjax.load, jetjax.predict",
            {"pythia8mc", "fastjet", "pyhepmc", "uproot", "matplotlib", "h5py"},
        ),
        ("jetjax.predict, jetjax.load_tagger, jetjax.evaluate", {"jetjax.training", "triton"}),
        ("import jetjax.cli", {"jax", "numpy"}),
    ],
)
def test_heavy_libraries_load_only_when_needed(code, absent):
    program = f"import sys, jetjax; {code}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert absent.isdisjoint(loaded)


def test_every_public_name_loads_and_is_documented():
    for module in (jetjax, jetjax.features, jetjax.nets, jetjax.plots):
        for name in set(module.__all__) - {"Order"}:
            assert getattr(module, name).__doc__, name
