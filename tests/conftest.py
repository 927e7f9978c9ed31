import os
from pathlib import Path

import jax
import numpy as np
import pytest

import jetjax
from tests.toys import SIMPLE_TAGGER, make_toy_sample


@pytest.fixture(scope="session")
def shared():
    """The directory of files that other programs wrote."""
    directory = Path(os.environ.get("JETJAX_TEST_DATA", "missing"))
    if not directory.is_dir():
        pytest.skip("JETJAX_TEST_DATA does not name a directory")
    return directory


@pytest.fixture(scope="session")
def reference(shared):
    return jetjax.load(shared / "jets/top_reference_2000.npz")


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    """Stores of top and QCD jets of R = 1.5."""
    directory = tmp_path_factory.mktemp("generated")
    return [jetjax.generate(x, 150, directory / x, workers=1) for x in ("top_500", "qcd_500")]


@pytest.fixture(scope="session")
def tops(tmp_path_factory):
    """Top jets of R = 0.8, after the detector."""
    directory = tmp_path_factory.mktemp("tops") / "store"
    return jetjax.load(
        jetjax.generate("top", 160, directory, detector="cms", workers=1)
    ).in_memory()


@pytest.fixture(scope="session")
def toys():
    return make_toy_sample(600)


@pytest.fixture(scope="session")
def toy_file(toys, tmp_path_factory):
    path = tmp_path_factory.mktemp("toys") / "toys.npz"
    fields = {name: getattr(toys.jets, name) for name in ("p4", "charge", "vertex")}
    np.savez(path, **fields, label=toys.labels, radius=toys.radius)
    return path


@pytest.fixture(scope="session")
def simple_run(toys, tmp_path_factory):
    """A run of a tiny custom tagger, with named classes and a known detector."""
    sample = toys.replace(classes=("qcd", "top"), detectors=["cms"])
    directory = tmp_path_factory.mktemp("simple") / "run"
    return jetjax.train(SIMPLE_TAGGER, sample, directory, learning_rate=0.05)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


def pytest_collection_modifyitems(items):
    """Run the slowest files first, so that the workers finish together."""
    slowest = (
        "test_manual",
        "test_commands",
        "test_scale",
        "test_extra_inputs",
        "test_auxiliary_targets",
        "test_weaver",
    )
    items.sort(key=lambda item: item.path.stem not in slowest)
