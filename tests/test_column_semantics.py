"""What a column means: its coordinate system, unit, letter case, and missing or large integers."""

import awkward as ak
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import vector
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, Jets, Sample
from tests.file_writers import write_arrays, write_tree
from tests.table_data import COLUMNS, JETS, LABELS, LISTS, MASK, P4, WIDE, assert_expected_jets

VECTORS = vector.Array(ak.zip(LISTS))
POLAR = {name: LISTS[name] for name in ("pt", "eta", "phi")}
FRACTION = LISTS["pt"] / ak.sum(LISTS["pt"], axis=1)
PARTS = {f"part_{name}": values for name, values in LISTS.items()}
EVENT_NUMBERS = 2**62 + np.arange(12)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr("jetjax.io.tables.table_columns.VALUES_PER_CHUNK", 1000)


def read_lists(reader, directory, lists):
    """Return the jets of these per-constituent columns, through one of the four entry points."""
    if reader == "from_awkward":
        return Jets.from_awkward(ak.zip(lists))
    if reader == "compute":
        return Jets.from_awkward(jetjax.compute(copy_jets, ak.zip(lists)))
    path = write_arrays(directory / "a.parquet", {f"part_{k}": x for k, x in lists.items()})
    columns = {name: f"part_{name}" for name in lists} if reader == "config" else None
    return jetjax.load(path, columns=columns).jets


def copy_jets(jets):
    return jets


@pytest.mark.parametrize("reader", ["from_awkward", "compute", "layout", "config"])
@pytest.mark.parametrize("name", ["z", "tau", "t", "x", "y", "rho", "theta", "pz"])
def test_field_beside_complete_system_is_extra(tmp_path, reader, name):
    jets = read_lists(reader, tmp_path, POLAR | {name: 5 * FRACTION})
    massless = vector.Array(ak.zip(POLAR | {"mass": 0 * FRACTION}))
    assert_allclose(jets.mass, ak.sum(massless, axis=1).mass, rtol=1e-4)
    # The "compute" reader passes through `to_awkward`, which prefixes all of these names.
    extra = jets.extras[f"input_{name}" if name == "pz" or reader == "compute" else name]
    assert_allclose(extra[jets.mask], ak.flatten(5 * FRACTION), rtol=1e-6)


@pytest.mark.parametrize("reader", ["from_awkward", "layout", "config"])
@pytest.mark.parametrize(
    "attributes",
    [
        {"pt": "pt", "y": "rapidity", "phi": "phi", "m": "mass"},
        {"rho": "pt", "eta": "eta", "phi": "phi", "tau": "mass"},
        {"PT": "pt", "Eta": "eta", "Phi": "phi", "Mass": "mass"},
        {"pt": "pt", "eta": "eta", "phi": "phi", "E": "E", "x": "pt", "y": "pt", "z": "pt"},
        {"px": "px", "py": "py", "pz": "pz", "E": "E", "Energy": "pt"},
    ],
)
def test_coordinate_names_give_expected_momenta(tmp_path, reader, attributes):
    lists = {name: getattr(VECTORS, attribute) for name, attribute in attributes.items()}
    jets = read_lists(reader, tmp_path, lists)
    assert_allclose(jets.p4[jets.mask], P4[MASK], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("reader", ["from_awkward", "compute", "layout", "config"])
@pytest.mark.parametrize("names", [("px", "py", "pz", "t"), ("pt", "eta", "phi", "t")])
def test_t_with_values_of_energy_is_rejected(tmp_path, reader, names):
    with pytest.raises(InputError, match=r"`t` is ambiguous.*rename it to `energy`"):
        read_lists(reader, tmp_path, {name: getattr(VECTORS, name) for name in names})


@pytest.mark.parametrize("names", [("px", "py", "pz", "t"), ("pt", "eta", "phi", "tau")])
def test_t_or_tau_completes_four_vector_record(names):
    massive = vector.Array(ak.zip(POLAR | {"mass": 20 * FRACTION}))
    array = ak.zip({name: getattr(massive, name) for name in names}, with_name="Momentum4D")
    for actual in (array, vector.Array(array)):
        jets = Jets.from_awkward(actual)
        assert_allclose(jets.p4[jets.mask][:, 3], ak.flatten(massive.E), rtol=1e-6)
        assert not jets.extras


@pytest.mark.parametrize("name", ["z", "t", "pt", "mass", "px", "energy"])
def test_extra_does_not_change_momenta_of_to_awkward(name):
    jets = Jets.from_p4(P4, extras={name: np.ones(MASK.shape)})
    array = ak.Array(jets.to_awkward(), behavior=vector.backends.awkward.behavior)
    components = [ak.flatten(getattr(array, x)) for x in ("px", "py", "pz", "E")]
    assert_allclose(np.transpose(components), P4[MASK])
    assert ak.all(array[f"input_{name}"] == 1)


def test_fraction_z_does_not_complete_pt_and_phi():
    with pytest.raises(InputError, match="these have pt, phi, z"):
        Jets.from_awkward(ak.zip({"pt": LISTS["pt"], "phi": LISTS["phi"], "z": FRACTION}))


def test_unselected_coordinates_survive_store(tmp_path):
    jets = Jets.from_awkward(ak.zip(LISTS | {"pz": FRACTION, "mass": 2 * FRACTION}))
    sample = jetjax.load(jetjax.save(Sample(jets), tmp_path / "store"))
    assert_expected_jets(sample)
    assert sorted(sample.jets.extras) == ["input_pz", "mass"]


@pytest.mark.parametrize("suffix", ["npz", "pandas", "csv"])
def test_stated_unit_of_file_is_trusted(tmp_path, suffix):
    arrays = {"p4": 100 * P4} if suffix == "npz" else {k: 100 * x for k, x in WIDE.items()}
    path = write_arrays(tmp_path / f"a.{suffix}", arrays)
    with pytest.raises(InputError, match="look like MeV"):
        jetjax.load(path)
    config_path = tmp_path / "a.toml"
    config_path.write_text(f"files = '{path.name}'\nunit = 'GeV'")
    store_path = jetjax.convert(config_path, tmp_path / "store")
    for sample in (jetjax.load(path, unit="GeV"), *map(jetjax.load, [config_path, store_path])):
        assert_allclose(Sample(sample.jets).jets.pt, 100 * JETS.pt, rtol=1e-5)


def test_stating_gev_leaves_store_up_to_date(tmp_path):
    """A store of 0.2.0 records no unit for GeV, whether or not it was stated."""
    path = write_arrays(tmp_path / "a.npz", {"p4": P4})
    store_path = jetjax.convert(path, tmp_path / "store")
    (tmp_path / "a.toml").write_text("files = 'a.npz'\nunit = 'GeV'")
    assert jetjax.convert(tmp_path / "a.toml", store_path) == store_path


def test_stated_unit_of_event_rows_is_trusted(tmp_path):
    write_arrays(
        tmp_path / "a.parquet", PARTS | {f"part_{x}": 100 * LISTS[x] for x in ("pt", "energy")}
    )
    (tmp_path / "a.toml").write_text("files = 'a.parquet'\nrows = 'events'\nunit = 'GeV'")
    store_path = jetjax.convert(tmp_path / "a.toml", tmp_path / "store", radius=1.4, workers=1)
    assert_allclose(jetjax.load(store_path).jets.pt, 100 * JETS.pt, rtol=1e-5)


@pytest.mark.parametrize(("unit", "scale"), [("GeV", 100), ("mev", 0.1)])
def test_stated_unit_in_python_is_trusted(unit, scale):
    array = ak.zip(POLAR | {"pt": 100 * LISTS["pt"]})
    padded = [ak.fill_none(ak.pad_none(array[name], 24), 0).to_numpy() for name in POLAR]
    for build_jets, arguments in [
        (Jets.from_p4, [100 * P4]),
        (Jets.from_ptetaphim, padded),
        (Jets.from_awkward, [array]),
    ]:
        with pytest.raises(InputError, match="look like MeV"):
            build_jets(*arguments)
        jets = Sample(build_jets(*arguments, unit=unit)).jets
        assert_allclose(jets.pt, scale * JETS.pt, rtol=1e-5)
    assert_array_equal(jetjax.compute(copy_jets, jets).p4, jets.p4)
    with pytest.raises(InputError, match="look like MeV"):
        jetjax.compute(copy_jets, array)


@pytest.mark.parametrize("change_case", [str.upper, str.title])
@pytest.mark.parametrize(
    ("suffix", "arrays", "label_name"),
    [
        ("csv", WIDE, "label"),
        ("pandas", WIDE, "is_signal_new"),
        ("parquet", PARTS, "jet_label"),
        ("root", PARTS, "label"),
    ],
)
def test_headers_match_in_any_letter_case(tmp_path, change_case, suffix, arrays, label_name):
    arrays = arrays | {label_name: LABELS, "weight": 0.5 + LABELS, "event_id": EVENT_NUMBERS}
    arrays = {change_case(name): values for name, values in arrays.items()}
    sample = jetjax.load(write_arrays(tmp_path / f"a.{suffix}", arrays))
    assert_expected_jets(sample)
    assert_array_equal(sample.labels, LABELS)
    assert_array_equal(sample.weights, 0.5 + LABELS)
    assert_array_equal(sample.event_ids, EVENT_NUMBERS)


def test_headers_that_differ_only_in_case_require_exact_match(tmp_path):
    arrays = WIDE | {"Weight": 2.0 + LABELS, "WEIGHT": 3.0 + LABELS}
    with pytest.raises(InputError, match="Weight, WEIGHT differ only in letter case"):
        jetjax.load(write_arrays(tmp_path / "a.csv", arrays))
    sample = jetjax.load(tmp_path / "a.csv", weight="WEIGHT")
    assert_array_equal(sample.weights, 3.0 + LABELS)


def write_with_null(directory, file_format, name, values):
    """Write a table whose column `name` is null in row 11, and return the path."""
    path = directory / f"a.{file_format}"
    if file_format == "csv":
        return write_arrays(path, WIDE | {name: pd.array([*values[:11], None], "Int64")})
    arrays = PARTS | {name: ak.mask(values, np.arange(12) < 11)}
    if file_format == "rntuple":
        return write_tree(path, arrays, is_rntuple=True)
    if file_format == "nested":
        arrays = {key: ak.unflatten(x, [5, 0, 7]) for key, x in arrays.items()}
    return write_arrays(path, arrays)


@pytest.mark.parametrize("file_format", ["csv", "parquet", "nested", "rntuple"])
def test_null_does_not_round_other_integers(tmp_path, file_format):
    path = write_with_null(tmp_path, file_format, "event", EVENT_NUMBERS)
    for source in (path, jetjax.convert(path, tmp_path / "store")):
        expected = [*EVENT_NUMBERS[:11].tolist(), -(2**63)]
        assert jetjax.load(source).per_jet["event"].tolist() == expected
    path = write_with_null(tmp_path, file_format, "track_count", np.arange(12))
    assert_array_equal(jetjax.load(path).per_jet["track_count"], [*range(11), np.nan])


@pytest.mark.parametrize("name", ["event_id", "weight", "label"])
@pytest.mark.parametrize(
    ("file_format", "location"),
    [("csv", "jet 11"), ("parquet", "jet 11"), ("nested", "event 2, jet 6")],
)
def test_null_in_required_column_is_rejected(tmp_path, name, file_format, location):
    with pytest.raises(InputError, match=f"{location}: {name} is missing"):
        jetjax.load(write_with_null(tmp_path, file_format, name, LABELS))


def test_null_does_not_round_constituent_integers():
    ids = 2**62 + ak.local_index(FRACTION)
    jets = Jets.from_awkward(ak.zip(POLAR | {"track_id": ak.mask(ids, ids > 2**62)}))
    assert jets.extras["track_id"][0, :3].tolist() == [-(2**63), 2**62 + 1, 2**62 + 2]


@pytest.mark.parametrize("suffix", ["csv", "pandas", "parquet", "root", "h5", "npz"])
def test_uint64_event_ids_do_not_wrap(tmp_path, suffix):
    ids = np.arange(12, dtype=np.uint64)
    ids[10:] += 2**63  # only the last chunk exceeds int64
    arrays = ({"p4": P4} if suffix == "npz" else WIDE) | {"event_id": ids}
    path = write_arrays(tmp_path / f"a.{suffix}", arrays)
    for source in (path, jetjax.convert(path, tmp_path / "store")):
        assert jetjax.load(source).event_ids.tolist() == ids.tolist()
    output_path = jetjax.write_features(path, "soft_drop", tmp_path / "features.parquet")
    assert pq.read_table(output_path)["event_id"].to_pylist() == ids.tolist()


@pytest.mark.parametrize("suffix", ["npz", "pandas"])
@pytest.mark.parametrize("name", ["p4", "weight", "label"])
def test_error_gives_jet_index_in_file_not_in_chunk(tmp_path, suffix, name):
    arrays = {"p4": P4.copy(), "weight": np.ones(12), "label": 1.0 * LABELS}
    arrays[name][11] = np.inf if name != "p4" else P4[11] * [1, 1, np.nan, 1]
    if suffix == "pandas":
        arrays |= dict(zip(WIDE, arrays.pop("p4").reshape(12, -1).T, strict=True))
    with pytest.raises(InputError, match=rf"jet 11\b.*{name}"):
        jetjax.load(write_arrays(tmp_path / f"a.{suffix}", arrays))


def test_per_jet_column_may_have_coordinate_name(tmp_path):
    path = write_arrays(tmp_path / "a.parquet", LISTS | {"target": 0.5 * LABELS})
    sample = jetjax.load(path, columns=COLUMNS | {"y": "target"})
    assert_expected_jets(sample)
    assert_array_equal(sample.per_jet["y"], 0.5 * LABELS)


def test_uint64_ids_of_event_rows_do_not_wrap(tmp_path):
    ids = np.arange(12, dtype=np.uint64) + 2**63
    write_arrays(tmp_path / "a.parquet", PARTS | {"event_id": ids})
    (tmp_path / "a.toml").write_text("files = 'a.parquet'\nrows = 'events'")
    store_path = jetjax.convert(tmp_path / "a.toml", tmp_path / "store", radius=1.4, workers=1)
    assert jetjax.load(store_path).event_ids.tolist() == ids.tolist()
