"""Expressions, labels and flat layouts in dataset configs, including every config of the manual."""

import re
import tomllib
import tracemalloc
from pathlib import Path

import awkward as ak
import msgspec
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError
from jetjax.expressions import FUNCTIONS
from jetjax.io.jet_files import open_source
from jetjax.io.sources import ReadOptions
from jetjax.io.tables.npz import NpzTable
from tests.file_writers import write_arrays
from tests.table_data import COLUMNS, LABELS, MASK, PT
from tests.table_data import PADDED as MASSIVE

MANUAL = (Path(__file__).parents[1] / "docs/dataset-configs.md").read_text()
CONFIGS = {
    tomllib.loads(x)["files"]: x for x in re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)
}
SIZES = MASK.sum(axis=1)
# The twelve jets with massless constituents, since many layouts store no fourth coordinate.
PADDED = MASSIVE | {"energy": PT * np.cosh(MASSIVE["eta"])}
LISTS = {name: ak.unflatten(x[MASK], SIZES) for name, x in PADDED.items()}
P4 = np.stack(
    [
        PT * np.cos(PADDED["phi"]),
        PT * np.sin(PADDED["phi"]),
        PT * np.sinh(PADDED["eta"]),
        PADDED["energy"],
    ],
    -1,
)
JETS = jetjax.Jets.from_p4(P4)
JET_PT, JET_ETA, JET_PHI = (np.asarray(x, float) for x in (JETS.pt, JETS.eta, JETS.phi))
DETA, DPHI = (PADDED["eta"] - JET_ETA[:, None]) * MASK, (PADDED["phi"] - JET_PHI[:, None]) * MASK
LOG_PT = np.log(np.where(MASK, PT, 1))
FLAT = {name: x[MASK] for name, x in PADDED.items()}
JET_IDS = np.repeat(np.arange(12), SIZES)
RELATIVE = {"log_pt": LOG_PT, "deta": DETA, "dphi": DPHI, "jet_eta": JET_ETA, "jet_phi": JET_PHI}
RELATIVE_COLUMNS = {"pt": "exp(log_pt)", "eta": "deta + jet_eta", "phi": "dphi + jet_phi"}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("jetjax.io.tables.table_columns.VALUES_PER_CHUNK", 150)
    monkeypatch.setattr("jetjax.io.tables.csv._BLOCK_CHARACTERS", 2000)


@pytest.fixture
def load_table(tmp_path):
    """Write arrays and a dataset config, and load them."""

    def write_and_load(arrays, columns=COLUMNS, suffix="npz", **options):
        path = write_arrays(tmp_path / f"table.{suffix}", arrays)
        config = {"files": path.name, "columns": columns} | options
        (tmp_path / "table.toml").write_bytes(msgspec.toml.encode(config))
        return jetjax.load(tmp_path / "table.toml")

    return write_and_load


def write_manual_config(name, data_path, directory):
    path = directory / "config.toml"
    path.write_text(CONFIGS[name].replace(name, str(data_path), 1))
    return path


def assert_expected_jets(sample):
    assert_array_equal(sample.jets.multiplicity, SIZES)
    assert_allclose(sample.jets.p4[sample.jets.mask], P4[MASK], rtol=1e-5, atol=1e-4)


def get_class_names(sample):
    return np.array(sample.classes)[sample.labels].tolist()


def to_lists(padded):
    return ak.unflatten(padded[MASK], SIZES)


def make_manual_arrays(name):
    """Return the twelve jets in the layout of the manual's file `name`."""
    energy, theta = PADDED["energy"], np.arctan2(PT, P4[..., 2])
    match name:
        case "salt.h5":
            flow = [np.where(MASK, x, np.nan) for x in (1e3 * PT, 1e3 * energy, DETA, DPHI)]
            jets = [JET_ETA, JET_PHI, 10 - 9 * LABELS, np.arange(12)]
            return {
                "flow": np.rec.fromarrays(
                    [*flow, MASK], names="flow_pt,flow_energy,flow_deta,flow_dphi,valid"
                ),
                "jets": np.rec.fromarrays(jets, names="eta,phi,R10TruthLabel_R22v1,eventNumber"),
            }
        case "hls4ml.h5":
            return {"jetConstituentList": P4, "jets": np.eye(59)[53 + LABELS]}
        case "omnilearned.h5":
            return {"data": np.stack([DETA, DPHI, LOG_PT], -1), "pid": LABELS}
        case "jetnet.hdf5":
            particles = np.stack([DETA, DPHI, PT / JET_PT[:, None], MASK], -1)
            return {"particle_features": particles, "jet_features": np.stack([JET_PT, JET_ETA], -1)}
        case "fccee.root":
            lists = {"e": energy, "p": energy, "theta": theta, "phi": PADDED["phi"]}
            flags = {"recojet_isB": LABELS, "recojet_isQ": 1 - LABELS}
            return {f"pfcand_{key}": to_lists(x) for key, x in lists.items()} | flags
        case "row_per_constituent.csv":
            return FLAT | {"jet_id": JET_IDS, "label": LABELS[JET_IDS]}
        case "mod.h5":
            pfcs = np.broadcast_arrays(FLAT["pt"], FLAT["eta"], FLAT["phi"], 0, 22)
            return {"pfcs": np.stack(pfcs, -1), "pfcs_index": np.append(0, SIZES.cumsum())}
        case "channels_first.npz" | "vectors.npy":
            return {"pf_vectors": P4.swapaxes(1, 2).copy(), "label": LABELS}


JET_FILES = sorted(CONFIGS.keys() - {"tlorentzvector.root", "vertices.parquet"})


@pytest.mark.parametrize("name", JET_FILES)
def test_manual_config_reads_synthetic_file(tmp_path, small_chunks, name):
    path, arrays = tmp_path / name.replace("hdf5", "h5"), make_manual_arrays(name)
    if path.suffix == ".npy":
        np.save(path, arrays["pf_vectors"])
    else:
        write_arrays(path, arrays)
    sample = jetjax.load(write_manual_config(name, path, tmp_path))
    assert_array_equal(sample.sizes, SIZES)
    assert_allclose([sample.jets.pt, sample.jets.mass], [JETS.pt, JETS.mass], rtol=1e-4)
    if name not in ("omnilearned.h5", "jetnet.hdf5"):
        assert_expected_jets(sample)
    if "label" in CONFIGS[name]:
        assert_array_equal(sample.labels, 1 - LABELS if name == "salt.h5" else LABELS)


def assert_twenty_jets(sample, has_eta=True):
    jets = sample.jets
    assert (len(sample), sample.sizes.sum()) == (20, 910)
    assert_allclose([jets.pt.sum(), jets.mass.sum()], [11742.06, 2374.30], atol=0.03)
    assert_allclose([jets.pt[0], jets.mass[0]], [589.036, 97.760], atol=0.002)
    assert_allclose(jets.eta[0], 1.4388 if has_eta else 0, atol=1e-4 if has_eta else 0.02)


@pytest.mark.parametrize("name", JET_FILES)
def test_manual_config_reads_public_layout(shared, tmp_path, name):
    sample = jetjax.load(write_manual_config(name, shared / "layouts" / name, tmp_path))
    assert_twenty_jets(sample, has_eta=name != "omnilearned.h5")
    if name == "hls4ml.h5":
        assert sample.classes == ("g", "q", "W", "Z", "t")
        assert np.bincount(sample.labels).tolist() == [2, 3, 3, 4, 8]
    elif name == "salt.h5":
        assert get_class_names(sample).count("top") == 8
    elif "label" in CONFIGS[name]:
        assert np.bincount(sample.labels).tolist() == [12, 8]


@pytest.mark.parametrize("name", ["vectors.npy", "fccee.toml", "hls4ml.toml"])
def test_public_layout_needs_no_expression(shared, name):
    assert_twenty_jets(jetjax.load(shared / "layouts" / name))


def test_positive_logarithms_are_exponentiated(shared, tmp_path):
    path = shared / "layouts/omnilearned_pt1.h5"
    sample = jetjax.load(write_manual_config("omnilearned.h5", path, tmp_path))
    assert sample.sizes.sum() == 718
    assert_allclose([sample.jets.pt.sum(), sample.jets.mass.sum()], [11630.41, 2273.50], atol=0.03)


@pytest.mark.parametrize("from_manual", [True, False])
def test_tlorentzvector_events_are_clustered(shared, tmp_path, from_manual):
    config = shared / "layouts/tlorentzvector.toml"
    if from_manual:
        config = write_manual_config("tlorentzvector.root", config.with_suffix(".root"), tmp_path)
    sample = jetjax.load(jetjax.convert(config, tmp_path / "store", workers=1))
    assert (len(np.unique(sample.per_jet["entry"])), len(sample)) == (100, 391)
    assert_allclose(sample.jets.pt.sum(), 63616.46, atol=0.05)


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("salt", 'eta = "flow.flow_deta + jets.eta" and phi = "flow.flow_dphi + jets.phi"'),
        ("omnilearned", 'pt = "exp(data[2])"'),
        ("omnilearned_pt1", 'pt = "exp(data[2])"'),
        ("jetnet", 'pt = "particle_features[2] * jet_features[0]"'),
        ("mod", 'offsets = { "pfcs" = "pfcs_index" }'),
        ("row_per_constituent", 'group_by = "jet_id"'),
        ("channels_first", 'px = "pf_vectors[:, 0, :]"'),
    ],
)
def test_mistaken_config_raises_with_fix(shared, name, fix):
    with pytest.raises(InputError, match=re.escape(fix)):
        jetjax.load(shared / f"layouts/{name}.toml")


def test_manual_lists_every_function():
    assert FUNCTIONS.keys() <= set(re.findall(r"\w+", MANUAL.split("### Padding")[0]))


@pytest.mark.parametrize(
    ("changes", "fix"),
    [
        ({"pt": "log_pt"}, "exp(log_pt)"),
        ({"pt": "log_pt", "energy": "log(energy)"}, "exp(log_pt)"),
        ({"pt": "log_fraction"}, "exp(log_fraction) * jet_pt"),
        ({"pt": "fraction"}, "fraction * jet_pt"),
        ({"eta": "deta", "phi": "dphi"}, "deta + jet_eta"),
        ({"pt": "X[0]", "eta": "X[1]", "phi": "X[2]", "energy": "X[3]"}, "X[:, 0, :]"),
    ],
)
def test_misdescribed_coordinates_raise_with_fix(load_table, changes, fix):
    fractions = {
        "fraction": PT / JET_PT[:, None],
        "log_fraction": LOG_PT - np.log(JET_PT[:, None]) * MASK,
    }
    arrays = (
        PADDED | RELATIVE | fractions | {"jet_pt": JET_PT, "X": np.stack([*PADDED.values()], 1)}
    )
    arrays = {name: np.concatenate([x] * 3) for name, x in arrays.items()}
    with pytest.raises(InputError, match=re.escape(fix)):
        load_table(arrays, COLUMNS | changes)


def test_expression_overrides_fraction_check(load_table):
    columns = {"pt": "1 * fraction", "eta": "deta", "phi": "dphi"}
    assert_allclose(
        load_table(RELATIVE | {"fraction": PT / JET_PT[:, None]}, columns).jets.pt, 1, rtol=1e-5
    )


@pytest.mark.parametrize("suffix", ["h5", "parquet", "root"])
@pytest.mark.parametrize(
    ("fill", "changes", "options"),
    [
        (0, {}, {}),
        (-999, {}, {"padding": -999}),
        (np.nan, {"mask": "isfinite(log_pt)"}, {}),
        (-np.inf, {}, {}),
    ],
)
def test_padding_is_removed_before_expressions(load_table, suffix, fill, changes, options):
    arrays = {k: np.where(MASK, x, fill) if x.ndim == 2 else x for k, x in RELATIVE.items()}
    sample = load_table(arrays, RELATIVE_COLUMNS | changes, suffix, **options)
    assert_expected_jets(sample)
    assert_array_equal(sample.per_jet["input_jet_eta"], JET_ETA)


def test_zero_logarithm_is_a_constituent_unless_ambiguous(load_table):
    log_pt = LOG_PT.copy()
    log_pt[3, 1] = 0
    assert_array_equal(load_table(RELATIVE | {"log_pt": log_pt}, RELATIVE_COLUMNS).sizes, SIZES)
    arrays = RELATIVE | {"deta": np.where(MASK, DETA, -JET_ETA[:, None])}
    with pytest.raises(InputError, match="state padding = 0"):
        load_table(arrays, RELATIVE_COLUMNS)
    assert_expected_jets(load_table(arrays, RELATIVE_COLUMNS, padding=0))
    assert set(load_table(arrays, RELATIVE_COLUMNS | {"mask": "1"}).sizes) == {MASK.shape[1]}


def test_expressions_skip_missing_constituents_and_broadcast_event_values(load_table):
    counts = [2, 0, 3, 1, 6]
    lists = {k: ak.pad_none(to_lists(x), 25) if x.ndim == 2 else x for k, x in RELATIVE.items()}
    arrays = {name: ak.unflatten(x, counts) for name, x in (lists | {"code": LABELS}).items()}
    columns = RELATIVE_COLUMNS | {
        "label": "code + run > 0",
        "weight": "2 * run",
        "z": "run + 0 * deta",
    }
    sample = load_table(arrays | {"run": np.arange(5)}, columns, "parquet")
    assert_expected_jets(sample)
    runs = np.repeat(np.arange(5), counts)
    assert_array_equal([sample.weights, sample.jets.extras["z"][:, 0]], [2 * runs, runs])
    assert_array_equal(sample.labels, LABELS + runs > 0)


def test_sums_constants_and_integer_extras(load_table):
    codes = np.arange(MASK.size, dtype=np.uint8).reshape(MASK.shape)
    columns = COLUMNS | {"z": "pt / sum(pt)", "code": "code", "bit": "code >> 1 & 1"}
    sample = load_table(
        PADDED | {"code": codes}, columns | {"charge": "-1", "weight": "0.5", "label": "1"}
    )
    extras = sample.jets.extras
    assert_allclose(extras["z"], (PT / PT.sum(axis=1, keepdims=True))[:, : SIZES.max()], rtol=1e-6)
    assert {extras["code"].dtype.kind, extras["bit"].dtype.kind} <= {"i", "u"}
    assert_array_equal(extras["bit"][sample.jets.mask], codes[MASK] // 2 % 2)
    assert (sample.jets.charge.sum(), sample.weights.sum(), sample.labels.sum()) == (
        -MASK.sum(),
        6,
        12,
    )


def test_names_that_are_not_identifiers_take_priority_over_expressions(load_table):
    wide = {f"PT {n}": 1000 * PT[:, n] for n in range(24)}
    arrays = wide | {
        "a-b": PADDED["eta"],
        "a": PT,
        "b": PT,
        "class": LABELS,
        "g/phi [rad]": PADDED["phi"],
    }
    columns = {"pt": "`PT *` / 1000", "eta": "a-b", "phi": "g/phi [rad]", "label": "class"}
    assert_expected_jets(load_table(arrays, columns, "h5"))


def test_only_named_columns_are_read(load_table, monkeypatch):
    read_names = set()
    iterate_chunks = NpzTable.iterate_chunks
    monkeypatch.setattr(
        NpzTable,
        "iterate_chunks",
        lambda self, names: read_names.update(names) or iterate_chunks(self, names),
    )
    load_table(RELATIVE | PADDED | {"tau": JET_PT}, RELATIVE_COLUMNS, keep="")
    assert read_names == RELATIVE.keys()


ONE_HOT = np.eye(3, dtype=int)[np.arange(12) % 3]


@pytest.mark.parametrize(
    ("arrays", "label", "classes"),
    [
        ({"y": ONE_HOT}, "y", ["a", "b", "c"]),
        ({"y": ak.from_regular(ONE_HOT)}, "y", ["a", "b", "c"]),
        ({"y": ak.from_regular(np.hstack([ONE_HOT + 7, ONE_HOT]))}, "y[3:]", ["a", "b", "c"]),
        (
            {f"label_{x}": ONE_HOT[:, n] for n, x in enumerate("abc")},
            ["label_c", "label_a", "label_b"],
            [],
        ),
        ({"y": np.arange(12) % 3}, ["y < 1", "y == 1", "y > 1"], ["a", "b", "c"]),
        ({"y": np.arange(12.0) % 3}, "y", ["a", "b", "c"]),
        (
            {"y": np.array([-5, 0, 21, 5, 0, 21] * 2)},
            "y",
            {"21": "c", "5": "a", "-5": "a", "0": "b"},
        ),
        ({"y": ak.Array(list("ABC") * 4)}, "y", {"A": "a", "B": "b", "C": "c"}),
    ],
)
def test_labels_get_stated_class_names(load_table, arrays, label, classes):
    sample = load_table(LISTS | arrays, COLUMNS | {"label": label}, "parquet", classes=classes)
    assert get_class_names(sample) == list("abc") * 4


def test_npz_without_columns_takes_classes_and_channels_first_p4(load_table):
    arrays = {"p4": P4.swapaxes(1, 2), "label": 10 - 9 * LABELS, "d0": PT}
    sample = load_table(arrays, {}, classes={"1": "top", "10": "qcd"})
    assert_expected_jets(sample)
    assert (get_class_names(sample), sample.classes.signal) == (["qcd", "top"] * 6, "top")
    assert list(sample.jets.extras) == ["d0"]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"pt": "exp(ptt)"}, {}, "has no column 'ptt'"),
        ({"pt": "pt +* 2"}, {}, "character 5"),
        ({"pt": "pt * hot"}, {}, "differ in length"),
        ({"pt": "log(-pt)"}, {}, "jet 0, constituent 0: p4 is not finite"),
        ({"pt": "pt * name"}, {}, "name must hold numbers"),
        ({"energy": "code"}, {}, "does not fit energy"),
        ({"label": "code"}, {"classes": ["a"]}, "jet 1: label is 1, but `classes` names only 0"),
        ({"label": "hot"}, {"classes": ["a", "b"]}, "2 names, but the label has 3 columns"),
        ({"label": "hot[:2]"}, {}, "jet 2: 0 label columns are set"),
        ({"label": "hot[5:9]"}, {}, "is empty"),
        ({"label": "gap > 0"}, {}, "jet 1: label is missing"),
        ({"weight": ["code", "gap"]}, {}, "only the label may be a list"),
        ({}, {"classes": ["a", "b"]}, "no label"),
        ({}, {"weight": 3}, "has no column '3'"),
        ({}, {"collections": {"sv": {"pt": "pt"}}}, "collections.sv: constituents need"),
    ],
)
def test_invalid_entry_raises(load_table, columns, options, message):
    per_jet = {
        "hot": ONE_HOT,
        "code": LABELS,
        "gap": np.where(LABELS, np.nan, 1),
        "name": ["x"] * 12,
    }
    with pytest.raises(InputError, match=message):
        load_table(PADDED | per_jet, COLUMNS | columns, **options)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "pandas", "root"])
def test_rows_are_grouped_across_chunks(load_table, small_chunks, suffix):
    per_jet = {"event": np.arange(12) // 2, "jet": LABELS, "true_mass": JET_PT, "w": 1.0 + LABELS}
    arrays = (
        FLAT
        | {name: x[JET_IDS] for name, x in per_jet.items()}
        | {"q": 0 * JET_IDS, "d0": FLAT["pt"]}
    )
    columns = COLUMNS | {
        "label": "jet",
        "weight": "w",
        "event_id": "event",
        "charge": "q",
        "d0": "d0",
    }
    sample = load_table(arrays, columns, suffix, group_by=["event", "jet"])
    assert_expected_jets(sample)
    actual = [sample.event_ids, sample.labels, sample.per_jet["true_mass"], sample.weights]
    assert_allclose(actual, [*per_jet.values()])
    assert {"charge", "d0"} <= {*sample.jets.fields}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"jet": JET_IDS % 2}, f"row {SIZES[:2].sum()}: jet = 0 recurs"),
        ({"jet": np.where(JET_IDS == 1, np.nan, JET_IDS)}, f"row {SIZES[0]}: jet is missing"),
        ({"jet": JET_IDS // 2}, f"row {SIZES[0]}: y changes within a jet, from 0 to 1"),
        (
            {"jet": JET_IDS, "pt": np.where(JET_IDS, "1.5", "n/a")},
            "pt must hold numbers, not 'n/a'",
        ),
    ],
)
def test_invalid_groups_raise(load_table, small_chunks, arrays, message):
    with pytest.raises(InputError, match=message):
        load_table(FLAT | {"y": JET_IDS} | arrays, COLUMNS | {"label": "y"}, group_by="jet")


def test_rows_of_one_matrix_are_grouped_by_a_component(load_table):
    arrays = {"X": np.stack([*FLAT.values(), JET_IDS, LABELS[JET_IDS]], axis=-1)}
    columns = {name: f"X[{index}]" for index, name in enumerate(FLAT)}
    sample = load_table(arrays, columns | {"label": "X[5]"}, group_by="X[4]")
    assert_expected_jets(sample)
    assert_array_equal(sample.labels, LABELS)
    with pytest.raises(InputError, match="weight takes one value per jet"):
        load_table(arrays, columns | {"weight": "X[0]"}, group_by="X[4]")


ENDS = SIZES.cumsum()
FLAT_PARTS = {f"part_{name}": x for name, x in FLAT.items()} | {"label": LABELS}
PART_COLUMNS = {name: f"part_{name}" for name in FLAT} | {"label": "label"}


@pytest.mark.parametrize(
    ("option", "index"),
    [
        ("offsets", np.append(0, ENDS)),
        ("offsets", ENDS - SIZES),
        ("offsets", ENDS),
        ("counts", SIZES.astype(np.uint8)),
    ],
)
def test_flat_arrays_are_split_across_chunks(load_table, small_chunks, option, index):
    sample = load_table(
        FLAT_PARTS | {"index": index}, PART_COLUMNS, **{option: {"part_*": "index"}}
    )
    assert_expected_jets(sample)
    assert_array_equal(sample.labels, LABELS)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (np.append(0, ENDS - 1), "covers rows 0 to"),
        (np.append(0, ENDS) + 1, "covers rows 1 to"),
        (np.append(0, ENDS[::-1]), "the size -"),
        (np.append(0, ENDS) / 7, "must hold integers"),
        (np.append(0, ENDS[2:]), "has 10 rows, but label has 12"),
    ],
)
def test_invalid_offsets_raise(load_table, index, message):
    with pytest.raises(InputError, match=message):
        load_table(FLAT_PARTS | {"index": index}, PART_COLUMNS, offsets={"part_*": "index"})


@pytest.mark.parametrize("grouping", [{"group_by": "id"}, {"counts": {"p*": "n"}}])
def test_flat_table_memory_is_independent_of_row_count(tmp_path, monkeypatch, grouping):
    monkeypatch.setattr("jetjax.io.tables.table_columns.VALUES_PER_CHUNK", 60_000)
    options = ReadOptions(columns={"pt": "2 * pt", "eta": "p_eta", "phi": "phi"}, **grouping)
    peaks = []
    for copies in (200, 2000):
        sizes = np.tile(SIZES, copies)
        arrays = {x: np.tile(FLAT[x.removeprefix("p_")], copies) for x in ("pt", "p_eta", "phi")}
        path = write_arrays(
            tmp_path / "a.h5", arrays | {"n": sizes, "id": np.arange(len(sizes)).repeat(sizes)}
        )
        with open_source(path, options):  # imports would count toward the peak
            tracemalloc.start()
        with open_source(path, options) as source:
            assert sum(len(chunk.sample) for chunk in source.chunks) == len(sizes)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


VERTEX_COUNTS = np.array([0, 2, 1, 0, 0, 3, 1, 1, 2, 2, 0, 0])
VERTICES = {name: np.linspace(0.1, 0.5, 12) for name in ("ptrel", "eta", "phi", "mass")}
VERTICES |= {"ntracks": np.arange(12, dtype=np.int16)}


def assert_expected_vertices(sample):
    vertices = sample.jets.collections["sv"]
    assert_array_equal(vertices.mask.sum(axis=1), VERTEX_COUNTS)
    p4 = vertices.p4[vertices.mask]
    assert_allclose(
        np.hypot(*p4.T[:2]), VERTICES["ptrel"] * JET_PT.repeat(VERTEX_COUNTS), rtol=1e-5
    )
    assert_array_equal(
        vertices.extras["track_count"][vertices.mask], VERTICES["ntracks"], strict=True
    )


def test_manual_config_reads_collection_into_store(tmp_path, small_chunks):
    arrays = {f"pf_{name}": x for name, x in LISTS.items()} | {"pf_quality": to_lists(1 * MASK)}
    arrays |= {f"sv_{name}": ak.unflatten(x, VERTEX_COUNTS) for name, x in VERTICES.items()}
    path = write_arrays(tmp_path / "a.parquet", arrays | {"jet_pt": JET_PT})
    config = write_manual_config("vertices.parquet", path, tmp_path)
    for sample in map(jetjax.load, (config, jetjax.convert(config, tmp_path / "store"))):
        assert_expected_jets(sample)
        assert_expected_vertices(sample)
        assert sample.jets.extras["quality"].dtype.kind == "i"


@pytest.mark.parametrize("is_flat", [True, False])
def test_collection_is_read_from_flat_or_padded_arrays(load_table, small_chunks, is_flat):
    arrays = {f"sv_{name}": x for name, x in VERTICES.items()}
    options = {"counts": {"sv_*": "n"}} if is_flat else {}
    if not is_flat:
        for name, values in arrays.items():
            arrays[name] = np.zeros((12, 3), values.dtype)
            arrays[name][np.arange(3) < VERTEX_COUNTS[:, None]] = values
    collections = tomllib.loads(CONFIGS["vertices.parquet"])["collections"]
    arrays |= PADDED | {"jet_pt": JET_PT, "n": VERTEX_COUNTS}
    assert_expected_vertices(load_table(arrays, collections=collections, **options))
