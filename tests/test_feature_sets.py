"""The options of `features --set`, and their metadata in the output file."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import jetjax
from jetjax import InputError, features
from tests.commands import call_cli


def test_options_are_applied_and_stored_in_the_metadata(toys, toy_file, tmp_path, capsys):
    sets = ["charge", "charge:kappa=2", "angularities: kappa=1, beta=3", "image:pixels=5"]
    flags = [argument for text in sets for argument in ("--set", text)]
    assert call_cli(capsys, "features", toy_file, *flags, "--out", tmp_path / "a.pq")[0] == 0
    table = pq.read_table(tmp_path / "a.pq")
    assert_allclose(table["charge_kappa2"], features.jet_charge(toys.jets, 2.0), atol=1e-5)
    assert_allclose(table["angularity"], features.angularity(toys.jets, 1.0, 3.0, 0.8), rtol=1e-3)
    assert np.shape(table["image"][0].as_py()) == (5, 5)
    records = json.loads(table.schema.metadata[b"jetjax"])["features"]
    assert records[2] == {
        "set": "angularities",
        "options": {"kappa": 1, "beta": 3, "r0": 0.8, "axis": "jet"},
        "columns": ["angularity"],
    }


def test_repeated_set_appends_its_options_to_the_column_names(toys, tmp_path):
    sets = ["angularities:beta=1", "angularities:beta=2,r0=1"]
    table = pq.read_table(jetjax.write_features(toys[:8], sets, tmp_path / "a.pq"))
    assert table.column_names[-2:] == ["angularity", "angularity_beta2_r01"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("softdrop", "unknown feature set 'softdrop'"),
        ("soft_drop:zcut=0.2", "invalid option 'zcut=0.2'.*z_cut, beta"),
        ("soft_drop:beta=1,beta=2", "each option once"),
        ("soft_drop:z_cut=0,2", "invalid value '0,2' for z_cut"),
        ("soft_drop:z_cut=nan", "z_cut must be finite, got nan"),
        ("nsubjettiness:axes=best", "unknown .*'best'; choose from kt"),
        ("image:pixels=0", "pixels must be positive, got 0"),
        ("cms:beta=2", "valid options: none"),
    ],
)
def test_invalid_option_raises_and_writes_no_file(toys, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        jetjax.write_features(toys[:8], text, tmp_path / "a.pq")
    assert not list(tmp_path.iterdir())
