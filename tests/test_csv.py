"""CSV dialects, and CSV files that must be rejected."""

import gzip
import zipfile

import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import jetjax
from jetjax import InputError
from tests.table_data import LABELS, P4, WIDE, assert_expected_jets

FRAME = pd.DataFrame(WIDE | {"label": LABELS})
CSV = FRAME.to_csv(index=False)


@pytest.mark.parametrize(
    "content",
    [
        FRAME.to_csv().encode(),
        FRAME.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n").encode("utf-8-sig"),
        FRAME.to_csv(index=False, sep="\t", quoting=1).encode(),
        f"Jets of run 7\n\n{CSV}\n{',' * 96}\n".encode(),
        f"# {CSV.replace(',', ', ').lower()}".encode(),
        gzip.compress(CSV.encode()),
    ],
    ids=["index", "semicolons", "tabs", "title", "savetxt", "gzip"],
)
def test_csv_dialects_give_same_jets(tmp_path, monkeypatch, content):
    monkeypatch.setattr("jetjax.io.tables.csv._BLOCK_CHARACTERS", 8000)
    (tmp_path / "a.csv").write_bytes(content)
    sample = jetjax.load(tmp_path / "a.csv")
    assert_expected_jets(sample)
    assert_array_equal(sample.labels, LABELS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV[:-900], "truncated"),
        (CSV.partition("\n")[2], "must name the columns"),
        (CSV.replace(str(P4[3, 0, 1]), "1 234.5"), "PY_0 must hold numbers, not '1 234.5'"),
        (FRAME.rename(index={11: "Total"}).to_csv(), "ends with a row 'Total'"),
        (CSV.replace("PX_", "x"), "layout that jetjax does not know.*x\\*"),
        (FRAME.assign(label=["qcd", "top", "QCD"] * 4).to_csv(), "has both 'QCD' and 'qcd'"),
        (CSV.partition("\n")[0], "CSV with data rows"),
        (CSV.replace("\n", f"\n{'GeV,' * 96}\n", 1), "below the header.*PX_0 = 'GeV'; remove"),
    ],
    ids=[
        "truncated",
        "no header",
        "thousands",
        "total",
        "unknown",
        "label case",
        "no rows",
        "units",
    ],
)
def test_malformed_csv_is_rejected(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        jetjax.load(tmp_path / "a.csv")


def test_workbook_error_suggests_csv(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as file:
        file.writestr("xl/workbook.xml", "")
    with pytest.raises(InputError, match="save its sheet as CSV"):
        jetjax.load(tmp_path / "a.xlsx")


def format_last_column(cells):
    """Return the table with a last column `extra` of these cells, and no final newline."""
    return FRAME.assign(extra=cells).to_csv(index=False).removesuffix("\n")


@pytest.mark.parametrize(
    ("cells", "last_cell"),
    [
        (["12345.678"], "12"),
        (["12345.678"], "12345.67"),
        (["12345.678"], ""),
        (["1.5", "12"], "12"),
        (["7", "187"], "1"),
        (["top", "qcd"], "to"),
    ],
)
def test_possibly_truncated_last_cell_requires_final_newline(tmp_path, cells, last_cell):
    text = format_last_column([*(cells * 11)[:11], last_cell])
    path = tmp_path / "a.csv"
    path.write_text(text)
    with pytest.raises(InputError, match=f"extra = '{last_cell}', may be truncated.*newline"):
        jetjax.load(path)
    path.write_text(text + "\n")
    assert_expected_jets(jetjax.load(path))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0", "1"], 1),
        (["12345.678", "-2.500"], -2.5),
        (["qcd", "top"], "top"),
        (["7", "187"], 187),
    ],
)
def test_complete_last_cell_needs_no_final_newline(tmp_path, cells, expected):
    (tmp_path / "a.csv").write_text(format_last_column(cells * 6))
    assert jetjax.load(tmp_path / "a.csv").per_jet["extra"][-1] == expected
