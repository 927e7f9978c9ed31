"""`pretrain`, on files in JetClass's layout that are made from the JetClass recipes."""

import awkward as ak
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jetjax
from jetjax import kinematics
from jetjax.pretrained.weaver import JETCLASS_CLASSES
from jetjax.workflows import pretrain
from tests.commands import call_cli
from tests.file_writers import write_tree

FILE_STEMS = "ZJetsToNuNu HToBB HToCC HToGG HToWW4Q HToWW2Q1L ZToQQ WToQQ TTBar TTBarLep".split()  # noqa: SIM905
SPLITS = {"train_100M": 0, "test_20M": 100, "val_5M": 120}  # with the number of each first file
JETS_PER_FILE = 6


def write_jetclass_file(path, jets, label):
    """Write the branches of Zenodo 6619768, with their types."""
    is_charged, pdg_id = jets.charge != 0, abs(jets.pdg_id)
    is_hadron = ~np.isin(pdg_id, (11, 13, 22))
    floats = dict(zip(("px", "py", "pz", "energy"), np.moveaxis(jets.p4, -1, 0), strict=True))
    floats["deta"] = (kinematics.eta(jets.p4) - jets.eta[:, None]) * np.sign(jets.eta)[:, None]
    floats["dphi"] = kinematics.delta_phi(kinematics.phi(jets.p4), jets.phi[:, None])
    floats |= {name: jets.extras[name] for name in ("d0val", "d0err", "dzval", "dzerr")}
    flags = {"ChargedHadron": is_hadron & is_charged, "NeutralHadron": is_hadron & ~is_charged}
    flags |= {"Photon": pdg_id == 22, "Electron": pdg_id == 11, "Muon": pdg_id == 13}
    padded = {
        f"part_{name}": np.float32(x) for name, x in (floats | {"charge": jets.charge}).items()
    }
    padded |= {f"part_is{name}": np.int32(x) for name, x in flags.items()}
    counts = np.asarray(jets.mask).sum(axis=1)
    columns = {name: ak.unflatten(x[np.asarray(jets.mask)], counts) for name, x in padded.items()}
    for name in JETCLASS_CLASSES:
        dtype = {"QCD": np.float32, "Tbqq": np.int32, "Tbl": np.int32}.get(name, bool)
        columns[f"label_{name}"] = np.full(len(jets), name == label, dtype)
    per_jet = {"pt": jets.pt, "eta": jets.eta, "phi": jets.phi, "energy": jets.total_p4[:, 3]}
    per_jet |= {"nparticles": counts, "sdmass": jets.mass}
    per_jet |= {f"tau{n}": np.full(len(jets), 0.1) for n in range(1, 5)}
    columns |= {f"jet_{name}": np.float32(x) for name, x in per_jet.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_tree(path, columns | {"aux_truth_match": np.ones(len(jets), np.float32)})


@pytest.fixture(scope="module")
def jetclass(tmp_path_factory):
    """The dataset's directory, and further QCD and top jets."""
    directory, unused = tmp_path_factory.mktemp("jetclass"), {}
    for label, stem in zip(JETCLASS_CLASSES, FILE_STEMS, strict=True):
        count = 3 * JETS_PER_FILE + (60 if label in ("QCD", "Tbqq") else 0)
        recipe = f"jetclass_{label.lower()}"
        store = jetjax.generate(recipe, count, directory / recipe, detector="cms-tracks", workers=1)
        sample = jetjax.load(store)
        for index, (split, number) in enumerate(SPLITS.items()):
            jets = sample[index * JETS_PER_FILE :][:JETS_PER_FILE].jets
            path = directory / f"Jet[Class]/Pythia/{split}/{stem}_{number:03}.root"
            write_jetclass_file(path, jets, label)
        unused[label] = sample[3 * JETS_PER_FILE :]
    return directory / "Jet[Class]", [unused["Tbqq"], unused["QCD"]]


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("part", "version=3 widths=8 pair_widths=4 heads=2 layers=1 readouts=1 particles=16"),
        ("lgatr", "size=small"),
    ],
)
def test_pretrained_run_is_an_initial_run(jetclass, capsys, tmp_path, name, options):
    directory, other_jets = jetclass
    command = ["pretrain", name, directory, "--out", tmp_path / "run", "--epochs", 2]
    command += [x for option in options.split() for x in ("--option", option)]
    status, _, errors = call_cli(capsys, *command)
    assert status == 0, errors
    run = jetjax.Run(tmp_path / "run")
    assert run.classes == JETCLASS_CLASSES
    assert set(run.provenance.jets.values()) == {10 * JETS_PER_FILE}
    assert (run.record.training.optimizer, run.record.options["inputs"]) == ("ranger", "full")
    assert call_cli(capsys, *command)[0] == 0  # a finished run is left as it is
    settings = {"epochs": 2, "val_fraction": 0.3, "test_fraction": 0.3, "match_pt": False}
    tuned = jetjax.train(name, other_jets, tmp_path / "tuned", init=run, freeze=True, **settings)
    assert tuned.classes == ("QCD", "Tbqq")
    weights = tuned.tagger.model.get_weights()
    for key, expected in run.tagger.model.get_weights().items():
        if not key.startswith("net-head"):
            assert_array_equal(weights[key], expected)


@pytest.mark.parametrize("name", pretrain.PUBLISHED_SETTINGS)
def test_invalid_settings_and_layout_fail_before_any_copy(tmp_path, name):
    for split in ("train_100M", "test_20M"):
        (tmp_path / split).mkdir()
        (tmp_path / split / "TTBar_000.root").touch()
    for settings, message in (
        ({}, r"has no files val_5M/\*\.root"),
        ({"schedule": "linear"}, "flat-decay"),
        ({"depht": 3}, "has no option 'depht'"),
    ):
        with pytest.raises(jetjax.InputError, match=message):
            jetjax.pretrain(name, tmp_path, tmp_path / "run", **settings)
    assert not (tmp_path / "jetclass-stores").exists()
