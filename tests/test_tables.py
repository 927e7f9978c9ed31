"""Every table format and layout, written from the same jets."""

import tracemalloc

import awkward as ak
import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError
from jetjax.inputs.labelling import load_labelled
from tests.file_writers import write_arrays
from tests.table_data import (
    COLUMNS,
    JETS,
    LABELS,
    LISTS,
    MASK,
    P4,
    PADDED,
    PT,
    WIDE,
    assert_expected_jets,
)

EXTRA_COLUMNS = {
    "event": 2**62 + np.arange(12),
    "lumi": np.arange(12, dtype=np.uint32),
    "tau": np.linspace(0, 1, 12, dtype=np.float32),
    "passes": LABELS > 0,
}
FORMATS = ["root", "parquet", "h5", "npz"]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr("jetjax.io.tables.table_columns.VALUES_PER_CHUNK", 600)


@pytest.fixture
def write_table(tmp_path):
    """Write to a path that contains special characters of globs, URLs and shells."""
    directory = tmp_path / "a[1] b\\c"
    directory.mkdir()
    return lambda suffix, arrays: write_arrays(directory / f"x:y [2].{suffix}", arrays)


def pad_with_value(value):
    return {name: np.where(MASK, x, value) for name, x in PADDED.items()}


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        (pad_with_value(0), {}),
        (pad_with_value(-999), {"padding": -999}),
        (pad_with_value(np.nan), {"padding": np.nan}),
        (pad_with_value(-1) | {"valid": MASK}, {"columns": COLUMNS | {"mask": "valid"}}),
        (pad_with_value(np.nan) | {"valid": 1.0 * MASK}, {"columns": COLUMNS | {"mask": "valid"}}),
        (PADDED | {"pt": 1000 * PT, "energy": 1000 * P4[..., 3]}, {"unit": "mev"}),
        ({"c": P4}, {"columns": {x: f"c[{n}]" for n, x in enumerate(("px", "py", "pz", "E"))}}),
    ],
)
def test_padded_tables_give_expected_jets(write_table, suffix, arrays, options):
    assert_expected_jets(jetjax.load(write_table(suffix, arrays), **{"columns": COLUMNS} | options))


@pytest.mark.parametrize("suffix", [*FORMATS, "csv", "pandas"])
def test_extra_columns_preserve_dtype_through_store_and_output(write_table, suffix):
    arrays = {"p4": P4, "label": LABELS} if suffix == "npz" else WIDE | {"is_signal_new": LABELS}
    path = write_table(suffix, arrays | EXTRA_COLUMNS)
    sample = jetjax.load(jetjax.convert(path, path.with_name("store [3]")))
    assert_expected_jets(sample)
    assert_array_equal(sample.labels, LABELS)
    assert sample.origin["read"]["unit"] == "GeV"
    table = pd.read_parquet(jetjax.write_features(path, "soft_drop", path.with_name("a b.pq")))
    for name, values in EXTRA_COLUMNS.items():
        for actual in (sample.per_jet[name], table[name].to_numpy()):
            assert_array_equal(actual.astype(values.dtype), values)
            assert actual.dtype == values.dtype or suffix == "csv"


@pytest.mark.parametrize("suffix", ["root", "parquet"])
def test_record_fields_are_selected_by_name(write_table, suffix):
    path = write_table(suffix, {"c": ak.zip(LISTS)})
    prefix = "c_" if suffix == "root" else "c."
    assert_expected_jets(jetjax.load(path, columns={x: prefix + x for x in COLUMNS}))
    if suffix == "parquet":
        with pytest.raises(InputError, match=r"name one of its fields: c\.pt, c\.eta"):
            jetjax.load(path, columns=dict.fromkeys(COLUMNS, "c"))


def test_hdf5_reads_compound_and_variable_length_datasets(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["tracks"] = np.rec.fromarrays(
            [*pad_with_value(np.nan).values(), MASK], names=[*COLUMNS, "ok"]
        )
        file["jets"] = np.rec.fromarrays(
            [5 * LABELS - 1, EXTRA_COLUMNS["event"]], names=["flavour", "event"]
        )
        for name, lists in LISTS.items():
            dataset = file.create_dataset(f"ragged/{name}", 12, h5py.vlen_dtype(float))
            dataset[:] = [x.to_numpy() for x in lists]
    columns = {x: f"tracks.{x}" for x in COLUMNS} | {"mask": "ok", "label": "flavour"}
    sample = jetjax.load(tmp_path / "a.h5", columns=columns)
    assert_expected_jets(sample)
    assert (sample.classes, sample.labels.tolist()) == (("-1", "4"), LABELS.tolist())
    assert_array_equal(sample.per_jet["jets.event"], EXTRA_COLUMNS["event"])
    assert_expected_jets(jetjax.load(tmp_path / "a.h5", tree="ragged", columns=COLUMNS))


def test_pandas_table_format_reads_booleans_and_categories(tmp_path):
    class_values = pd.Categorical(np.array(["top", "qcd"])[LABELS])
    pd.DataFrame(WIDE | EXTRA_COLUMNS | {"label": class_values}).to_hdf(
        tmp_path / "a.h5", key="df", format="table"
    )
    sample = jetjax.load(tmp_path / "a.h5")
    assert_expected_jets(sample)
    assert np.array(sample.classes)[sample.labels].tolist() == list(class_values)
    assert_array_equal(sample.per_jet["passes"], EXTRA_COLUMNS["passes"], strict=True)


def test_event_columns_are_broadcast_to_jets(write_table):
    counts = np.array([2, 0, 3, 1, 6, 0])
    arrays = {name: ak.unflatten(x, counts) for name, x in (LISTS | {"top": LABELS}).items()}
    arrays |= {"w": np.arange(6.0), "run": np.arange(6), "muon_pt": ak.Array([[1.0]] * 6)}
    sample = jetjax.load(
        write_table("parquet", arrays), columns=COLUMNS | {"label": "top", "weight": "w"}
    )
    assert_expected_jets(sample)
    event = np.repeat(np.arange(6), counts)
    for actual in (sample.weights, sample.per_jet["run"], sample.per_jet["entry"]):
        assert_array_equal(actual, event)
    assert_array_equal(sample.labels, LABELS)
    assert_array_equal(sample.event_ids[:, None] == sample.event_ids, event[:, None] == event)
    assert sample.origin["read"]["unread"] == "muon_pt"


@pytest.mark.parametrize("suffix", ["h5", "parquet"])
def test_padding_jets_are_removed_from_events(write_table, suffix):
    arrays = {
        name: np.pad(x.reshape(6, 2, 24), ((0, 0), (0, 1), (0, 0))) for name, x in PADDED.items()
    }
    sample = jetjax.load(write_table(suffix, arrays), columns=COLUMNS)
    assert_expected_jets(sample)
    assert_array_equal(sample.per_jet["jet_index"], LABELS)


def make_dijet_events():
    """Return the pT, eta and phi of events that hold one jet and its mirror image."""
    mirrored = {"pt": PT, "eta": PADDED["eta"], "phi": PADDED["phi"] + np.pi}
    return {name: np.hstack([PADDED[name], x]) for name, x in mirrored.items()}


@pytest.mark.parametrize("suffix", ["pandas", "csv", "parquet"])
def test_lhc_olympics_layout_is_clustered_with_labels(write_table, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("jetjax.io.tables.table_columns.VALUES_PER_CHUNK", 15_000)
    rows = np.pad(np.stack([*make_dijet_events().values()], axis=-1), ((0, 0), (0, 652), (0, 0)))
    path = write_table(suffix, dict(enumerate([*rows.reshape(12, -1).T, 1.0 * LABELS])))
    sample = jetjax.load(jetjax.convert(path, tmp_path / "a", radius=1.4, pt_min=0, workers=1))
    assert_allclose(sample.jets.pt, np.repeat(JETS.pt, 2), rtol=1e-5)
    assert_array_equal(sample.labels, np.repeat(LABELS, 2))
    assert sample.jets.pdg_id is None


def test_event_rows_require_rows_option(write_table, tmp_path):
    path = write_table(
        "root", make_dijet_events() | {"w": -np.arange(12.0), "event": EXTRA_COLUMNS["event"]}
    )
    text = f"files = '{path.name}'\n[columns]\npt = 'pt'\neta = 'eta'\nphi = 'phi'\nweight = 'w'"
    config_path = path.with_name("a.toml")
    config_path.write_text(text)
    with pytest.raises(InputError, match='put rows = "events"'):
        jetjax.load(config_path)
    config_path.write_text("rows = 'events'\n" + text)
    sample = jetjax.load(jetjax.convert(config_path, tmp_path / "a", radius=1.4, workers=1))
    assert_allclose(sample.jets.pt, np.repeat(JETS.pt, 2), rtol=1e-5)
    assert_array_equal(sample.weights, np.repeat(-np.arange(12), 2))
    assert_array_equal(sample.per_jet["event"], np.repeat(EXTRA_COLUMNS["event"], 2))


@pytest.mark.parametrize("suffix", [*FORMATS, "csv"])
@pytest.mark.parametrize(
    ("p4", "message"),
    [
        (np.stack([*PADDED.values()], axis=-1) * MASK[..., None], r"like \(pT, eta, phi, E\)"),
        (np.roll(P4, 1, axis=-1), r"like \(E, px, py, pz\)"),
        (np.where(MASK[..., None], P4, -999), "-999.*mask"),
        (1000 * P4, "like MeV"),
    ],
)
def test_every_reader_rejects_invalid_momenta(write_table, suffix, p4, message):
    parts = {f"part_{x}": p4[..., k] for k, x in enumerate(("px", "py", "pz", "energy"))}
    wide = dict(zip(WIDE, p4.reshape(12, -1).T, strict=True))
    with pytest.raises(InputError, match=message):
        jetjax.load(write_table(suffix, {"npz": {"p4": p4}, "csv": wide}.get(suffix, parts)))


def test_event_rows_in_unstated_mev_are_rejected(write_table, tmp_path):
    events = make_dijet_events()
    path = write_table("h5", events | {"pt": 1000 * events["pt"]})
    text = f"files = '{path}'\nrows = 'events'\n[columns]\npt = 'pt'\neta = 'eta'\nphi = 'phi'"
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(InputError, match="like MeV"):
        jetjax.convert(tmp_path / "a.toml", tmp_path / "a", workers=1)


def test_npz_classes_array_names_labels(write_table):
    arrays = {"p4": P4, "label": np.arange(12) % 3, "classes": ["qcd", "w", "top"], "d0": PT}
    sample = jetjax.load(write_table("npz", arrays))
    assert (sample.classes, sample.labels.tolist()) == (("qcd", "w", "top"), [0, 1, 2] * 4)
    assert list(sample.jets.extras) == ["d0"]
    with pytest.raises(InputError, match="label"):
        jetjax.load(write_table("npz", arrays | {"classes": ["qcd", "w"]}))


def test_jetclass_one_hot_labels_give_ten_classes(write_table):
    names = ("QCD", "Hbb", "Hcc", "Hgg", "H4q", "Hqql", "Zqq", "Wqq", "Tbqq", "Tbl")
    class_values = np.arange(12) % 10
    dtypes = ("f4", bool, "i4")
    arrays = {f"label_{x}": (class_values == n).astype(dtypes[n % 3]) for n, x in enumerate(names)}
    sample = jetjax.load(write_table("root", arrays | {f"part_{k}": x for k, x in LISTS.items()}))
    assert (sample.classes, sample.labels.tolist()) == (names, class_values.tolist())


@pytest.mark.parametrize(
    ("suffix", "arrays", "message"),
    [
        *((x, {"y": LABELS}, "label_column='y'") for x in FORMATS),
        *((x, {"labels_1hot": np.eye(2)[LABELS], "y": np.eye(2)[LABELS]}, "y_0") for x in FORMATS),
        *((x, {"event_weight": 1.0 + LABELS}, "weight_column='event_weight'") for x in FORMATS),
        ("h5", {"target": np.eye(40)[LABELS]}, "'target' looks like a label"),
        ("npz", {"y": LABELS.astype(object)}, "'y' looks like a label, but holds pickled"),
        ("npz", {"is_signal": 0}, "label_column='is_signal'"),
        ("npz", {"xsec_weight": 0.3}, "weight_column='xsec_weight'"),
        ("pandas", {"truth": np.array(["q", "g"] * 6, object)}, "'truth' looks like a label"),
    ],
)
def test_unused_label_or_weight_column_raises(write_table, toys, suffix, arrays, message):
    parts = {f"part_{name}": x for name, x in PADDED.items()}
    path = write_table(suffix, {"npz": {"p4": P4}, "pandas": WIDE}.get(suffix, parts) | arrays)
    with pytest.raises(InputError, match=message):
        load_labelled([path, jetjax.Sample(toys.jets[:5])])


def test_keep_selects_extra_columns(write_table):
    path = write_table("parquet", WIDE | EXTRA_COLUMNS)
    assert list(jetjax.load(path, keep=["ev*", "tau"]).per_jet) == ["event", "tau"]
    with pytest.raises(InputError, match="has no column 'Tau' to keep"):
        jetjax.load(path, keep="Tau")


@pytest.mark.parametrize("suffix", FORMATS)
def test_convert_memory_is_independent_of_jet_count(write_table, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("jetjax.io.tables.table_columns.VALUES_PER_CHUNK", 100_000)
    monkeypatch.setattr("jetjax.io.store.SHARD_JETS", 1000)
    peaks = []
    for copies in (200, 2000):
        arrays = {f"part_{name}": np.tile(x, (copies, 1)) for name, x in PADDED.items()}
        path = write_table(
            suffix, {"p4": np.tile(P4, (copies, 1, 1))} if suffix == "npz" else arrays
        )
        tracemalloc.start()
        jetjax.convert(path, tmp_path / str(copies))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
