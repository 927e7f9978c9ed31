"""The layouts of public datasets, Awkward input, and stores."""

import json
import subprocess
import sys

import awkward as ak
import numpy as np
import pandas as pd
import pytest
import vector
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, Jets, Sample, features, kinematics
from tests.file_writers import write_tree
from tests.toys import make_toy_jets, shuffle_constituents


def make_top_tagging_frame(sample):
    """Return the sample as a DataFrame in the layout of the top-tagging reference set."""
    p4 = np.zeros((len(sample), 200, 4), np.float32)
    p4[:, : sample.jets.slots] = np.roll(sample.jets.p4, 1, axis=-1)
    names = [f"{x}_{slot}" for slot in range(200) for x in ("E", "PX", "PY", "PZ")]
    truth = {f"truth{x}": np.float32(9) for x in ("E", "PX", "PY", "PZ")}
    frame = pd.DataFrame(p4.reshape(len(p4), -1), columns=names).assign(**truth).copy()
    return frame.assign(ttv=0, is_signal_new=sample.labels.astype(int))


@pytest.mark.parametrize("layout", ["table", "fixed"])
def test_top_tagging_layout_preserves_jets_and_labels(toys, tmp_path, monkeypatch, layout):
    monkeypatch.setattr("jetjax.io.tables.table_columns.VALUES_PER_CHUNK", 16_000)
    make_top_tagging_frame(toys[:50]).to_hdf(
        tmp_path / "a.h5", key="table", format=layout, complib="blosc", complevel=9
    )
    sample = jetjax.load(tmp_path / "a.h5")
    assert sample.radius == 0.8
    assert_array_equal(sample.labels, toys.labels[:50])
    assert_array_equal(sample.fingerprints, toys.fingerprints[:50])


def test_quark_gluon_layout_gives_momenta_and_charges(tmp_path):
    particles = np.zeros((2, 3, 4))
    particles[0, :2] = [[100, 0.5, 6.8, 211], [50, 0.6, 6.2, 22]]
    particles[1, 0] = [80, -1, -0.5, -321]
    np.savez(tmp_path / "a.npz", X=particles, y=[1.0, 0.0])
    np.savez(tmp_path / "b.npz", X=particles[:, :2], y=[1.0, 0.0])
    sample = jetjax.load(tmp_path / "*.npz")
    assert (sample.radius, sample.labels.tolist()) == (0.4, [1, 0, 1, 0])
    assert sample.jets.charge[:2].tolist() == [[1, 0], [-1, 0]]
    p4 = sample.jets.p4[0]
    assert_allclose(
        [kinematics.rapidity(p4), kinematics.phi(p4) + 2 * np.pi],
        particles[0, :2, 1:3].T,
        atol=1e-5,
    )


def test_jetclass_ii_root_and_parquet_agree(shared, tmp_path):
    paths = shared / "root/JetClassII_example.root", shared / "jets/JetClassII_example.parquet"
    root, parquet = (jetjax.load(x, signal="0-14", background="161-187") for x in paths)
    table = ak.from_parquet(paths[1])
    selected = table[(table.jet_label < 15) | (table.jet_label > 160)]
    assert root.digest() == parquet.digest()
    assert root.radius == 0.8
    assert_array_equal(root.labels, selected.jet_label < 15)
    assert_array_equal(root.jets.extras["d0val"][root.jets.mask], ak.flatten(selected.part_d0val))
    store_path = jetjax.convert(
        paths[0], tmp_path / "store", signal="0-14", background="161-187", workers=1
    )
    assert jetjax.load(store_path).digest() == root.digest()
    with pytest.raises(InputError, match=r"only \d of the class"):
        jetjax.train("nbody", paths[0], tmp_path / "run")


def test_signal_is_selected_from_one_hot_branches(tmp_path):
    lists = make_toy_jets(6).to_awkward()
    class_index = np.arange(6) % 3
    columns = {
        f"part_{x}": lists[y]
        for x, y in zip(("px", "py", "pz", "energy"), lists.fields, strict=False)
    }
    columns |= {
        "label_QCD": (class_index == 0).astype("f4"),
        "label_Hbb": class_index == 1,
        "label_Tbqq": (class_index == 2).astype("i4"),
    }
    path = write_tree(tmp_path / "a.root", columns)
    assert jetjax.load(path, signal="Tbqq", background="label_QCD").labels.tolist() == [0, 1, 0, 1]
    assert jetjax.load(path, background="QCD").labels.tolist() == [0, 1, 1] * 2
    with pytest.raises(InputError, match="no jet is of class tbqq; found Hbb, QCD, Tbqq"):
        jetjax.load(path, signal="tbqq")


def test_dataset_config_maps_columns_and_unit(tmp_path):
    jets = make_toy_jets(5)
    lists = vector.Array(jets.to_awkward()[["px", "py", "pz", "E"]])
    columns = {
        "c_pt": 1000 * lists.pt,
        "c_eta": lists.eta,
        "c_phi": lists.phi,
        "c_e": 1000 * lists.E,
    }
    columns |= {"c_d0": lists.px, "top": np.arange(5) % 2, "w": -np.arange(5.0)}
    write_tree(tmp_path / "a:b.root", columns, "custom")
    ak.to_parquet(ak.zip(columns, depth_limit=1), tmp_path / "b.parquet")
    names = dict(zip(("pt", "eta", "phi", "energy", "d0", "label", "weight"), columns, strict=True))
    mapping = "\n".join(f'{field} = "{column}"' for field, column in names.items())
    header = 'files = ["*.root", "b.parquet"]\nradius = 1.0\nunit = "MeV"\n[columns]\n'
    (tmp_path / "dataset.toml").write_text(header + mapping)
    sample = jetjax.load(tmp_path / "dataset.toml")
    assert (len(sample), sample.radius, sample.weights[-1]) == (10, 1.0, -4)
    assert_allclose(sample.jets.total_p4[5:], jets.total_p4, rtol=1e-5, atol=1e-3)
    assert_allclose(sample.jets.extras["d0"][:5].sum(axis=1), jets.total_p4[:, 0], rtol=1e-5)
    with pytest.raises(InputError, match="has no column 'absent'; it has c_pt"):
        jetjax.load(tmp_path / "b.parquet", columns=names | {"pt": "absent"})


@pytest.mark.parametrize(
    "names",
    [
        ("px", "py", "pz", "E"),
        ("x", "y", "z", "t"),
        ("pt", "eta", "phi", "mass"),
        ("rho", "theta", "phi", "energy"),
        ("pt", "rapidity", "phi", "M"),
    ],
)
def test_from_awkward_converts_each_coordinate_system(names):
    jets = make_toy_jets(6)
    lists = vector.Array(ak.values_astype(jets.to_awkward()[["px", "py", "pz", "E"]], float))
    actual = Jets.from_awkward(ak.zip({name: getattr(lists, name) for name in names}))
    assert_allclose(actual.p4[actual.mask], jets.p4[jets.mask], rtol=1e-5, atol=1e-4)


def test_from_awkward_accepts_sliced_and_reordered_arrays():
    jets = shuffle_constituents(make_toy_jets(8))[0]
    array = jets.to_awkward()
    assert_array_equal(
        Jets.from_awkward(array).vertex.sum(axis=1).round(4), jets.vertex.sum(axis=1).round(4)
    )
    for rows in (np.s_[3:], np.s_[::-2], [5, 0, 5], np.arange(8) % 3 == 0, 4):
        assert_allclose(Jets.from_awkward(array[rows]).pt, jets.pt[rows], rtol=1e-5)
    assert_array_equal(
        Jets.from_awkward(ak.pad_none(array[:, 2:], 40)).multiplicity, jets.multiplicity - 2
    )


VALID_ARRAYS = {"p4": make_toy_jets(4).p4, "label": [0, 1, 0, 1]}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"momenta": VALID_ARRAYS["p4"]}, "has no array 'p4'"),
        ({"p4": VALID_ARRAYS["p4"][..., :3]}, "shape"),
        ({"p4": VALID_ARRAYS["p4"][:0]}, "holds no jets"),
        ({"p4": np.roll(VALID_ARRAYS["p4"], 1, axis=-1)}, "order px, py, pz, E"),
        (
            {"p4": np.where(np.arange(24)[:, None] == 5, np.nan, VALID_ARRAYS["p4"])},
            "jet 0, constituent 5",
        ),
        ({"p4": VALID_ARRAYS["p4"], "labels": VALID_ARRAYS["label"]}, "name it 'label'"),
        (VALID_ARRAYS | {"weight": [1, 2]}, "weight must have shape"),
        ({"p4": np.array([{}], object)}, "has dtype object"),
    ],
)
def test_invalid_npz_error_names_file_and_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(InputError, match=rf"bad\.npz: .*{message}"):
        jetjax.load(tmp_path / "bad.npz")


@pytest.mark.parametrize(
    "name",
    [
        "jets/delphes_w.npz",
        "jets/JetClassII_example.parquet",
        "root/JetClassII_example.root",
        "2pcnn/wgts_2pcnn_fatjet_w_vs_q.h5",
    ],
)
def test_truncated_file_is_rejected(shared, tmp_path, name):
    (tmp_path / "partial").write_bytes((shared / name).read_bytes()[:100_000])
    with pytest.raises(InputError, match="partial: is truncated"):
        jetjax.load(tmp_path / "partial")


@pytest.fixture
def store_path(toys, tmp_path, monkeypatch):
    monkeypatch.setattr("jetjax.io.store.SHARD_JETS", 250)
    monkeypatch.setattr("jetjax.io.store.CHUNK_JETS", 40)
    return jetjax.save(toys, tmp_path / "store")


def test_store_supports_random_row_access(toys, store_path):
    sample = jetjax.load(store_path)
    rows = np.random.default_rng(0).permutation(600)[:70]
    assert (sample.digest(), sample.radius) == (toys.digest(), 0.8)
    assert_array_equal(sample[rows].jets.vertex, toys[rows].jets.vertex[:, : sample.slots])


def test_store_opens_without_jetjax(toys, store_path):
    program = (
        "import sys, awkward, pandas\n"
        f"lists = awkward.from_parquet('{store_path}/*.parquet')\n"
        f"table = pandas.read_parquet('{store_path}')\n"
        "print(awkward.count(lists.part_px), table.jet_nparticles.sum(), 'jetjax' in sys.modules)"
    )
    total = str(toys.jets.multiplicity.sum())
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == [
        total,
        total,
        "False",
    ]


def test_damaged_or_newer_store_is_rejected(toys, store_path):
    with pytest.raises(InputError, match="already holds another result"):
        jetjax.save(toys, store_path)
    shard = store_path / "jets-00001.parquet"
    content = shard.read_bytes()
    shard.write_bytes(content[:2000] + bytes(50) + content[2050:])
    with pytest.raises(InputError, match=r"00001\.parquet: is truncated or damaged"):
        jetjax.load(store_path).digest()
    shard.unlink()
    with pytest.raises(InputError, match="is missing from the store"):
        jetjax.load(store_path)
    (store_path / "_store.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="upgrade jetjax"):
        jetjax.load(store_path)


def test_feature_table_has_one_row_per_jet(toys, store_path, tmp_path, monkeypatch):
    monkeypatch.setattr("jetjax.workflows.features._MAX_JETS_PER_CHUNK", 300)
    sets = ["nsubjettiness", "image", "angularities", "charge", "lund", "correlators"]
    table = ak.from_parquet(jetjax.write_features(store_path, sets, tmp_path / "a.parquet"))
    assert_array_equal(table.event_id, toys.event_ids)
    assert_array_equal(table.multiplicity, toys.jets.multiplicity)
    assert_allclose(table.tau32, features.nsubjettiness_ratio(toys.jets, 3), atol=1e-4)
    assert_array_equal(ak.num(table.lund_kt), features.lund(toys.jets).mask.sum(axis=1))
    assert table.image.to_numpy().shape == (600, 37, 37)
    with pytest.raises(InputError, match="specify `radius`"):
        jetjax.write_features(Sample(toys.jets), "image", tmp_path / "b.parquet")
    assert not (tmp_path / "b.parquet").exists()


def test_structured_npy_loads_and_pickled_npy_raises(tmp_path):
    array = np.array([([3, 0], [4, 0], [0, 0], b"top")], ">2f4,>2f4,>2f4,S3")
    np.save(tmp_path / "a.npy", array)
    columns = {name: f"array.f{index}" for index, name in enumerate(("px", "py", "pz", "label"))}
    sample = jetjax.load(tmp_path / "a.npy", columns=columns)
    assert (sample.jets.pt.tolist(), sample.classes) == ([5], ("top",))
    np.save(tmp_path / "a.npy", np.array([{}]))
    with pytest.raises(InputError, match="pickled Python objects"):
        jetjax.load(tmp_path / "a.npy")
