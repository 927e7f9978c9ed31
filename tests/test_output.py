"""Output tables, read back with other libraries, and their behavior on a kill or a full disk."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import awkward as ak
import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import uproot

from jetjax import InputError
from jetjax.io.output import check_output, write_table

SUFFIXES = [".parquet", ".root", ".h5", ".csv"]
SCALAR_COLUMNS = {
    "event": np.array([2**63 + 1, 5, 2**53 + 1], np.uint64),
    "score": np.array([0.25, -1.5, 3], np.float32),
    "half": np.array([0.5, 1, 2], np.float16),
    "passes": np.array([True, False, True]),
    "sample name": np.array(["tt̄, boosted", 'a "b"', "x"]),
}
IMAGE = np.arange(12.0).reshape(3, 2, 2)
LISTS = np.arange(6.0).reshape(3, 2), np.array([[1, 1], [0, 0], [1, 0]], bool)

FULL_DISK_PROGRAM = """
import errno, resource, sys
from pathlib import Path
import numpy as np
from jetjax.io.output import write_table

values = np.random.default_rng(0).random((20_000, 4))
for limit in (100, 5_000, 200_000, 1_500_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    for out in map(Path, sys.argv[1:]):
        chunk = {"a": values, "b": values[:, 0]}
        if out.suffix != ".csv":
            chunk["lists"] = values, values > 0.5
        try:
            write_table(out, [chunk] * 8)
        except OSError as error:
            print(errno.errorcode[error.errno])
"""
KILLED_PROGRAM = """
import os, signal, sys
from pathlib import Path
import numpy as np
from jetjax.io.output import write_table

def produce_chunks():
    yield {"a": np.arange(100_000)}
    os.kill(os.getpid(), signal.SIGKILL)

if sys.argv[2] == "named":
    vars(os).pop("O_TMPFILE", None)
write_table(Path(sys.argv[1]), produce_chunks())
"""


def run_program(program, *arguments):
    command = [sys.executable, "-B", "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)


def read_table(path):
    """Return the columns as Python lists, and the metadata as JSON."""
    if path.suffix == ".parquet":
        with path.open("rb") as file:
            table = pq.read_table(file)
        return table.to_pydict(), (table.schema.metadata or {}).get(b"jetjax")
    if path.suffix == ".root":
        with path.open("rb") as raw, uproot.open(raw) as file:
            return {x.name: ak.to_list(x.array()) for x in file["jets"]}, file.get("jetjax")
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            columns = {}
            for name, dataset in file.items():
                rows = dataset.asstr()[:] if h5py.check_string_dtype(dataset.dtype) else dataset[:]
                columns[name] = [np.asarray(row).tolist() for row in rows]
            return columns, file.attrs.get("jetjax")
    sidecar = path.with_name(path.name + ".json")
    return pd.read_csv(path).to_dict("list"), sidecar.read_text() if sidecar.exists() else None


@pytest.mark.parametrize("has_unnamed_files", [True, False])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_values_and_metadata_round_trip_at_any_path(
    tmp_path, monkeypatch, suffix, has_unnamed_files
):
    monkeypatch.chdir(tmp_path)
    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    chunk = SCALAR_COLUMNS | {"image": IMAGE}
    expected = {name: values.tolist() for name, values in SCALAR_COLUMNS.items()}
    if suffix == ".csv":
        expected |= {"image_1_0": [2, 6, 10]}
    else:
        chunk |= {"kt": LISTS, "nkt": np.arange(3), "pair": (LISTS[0], np.ones((3, 2), bool))}
        expected |= {"image": IMAGE.tolist(), "kt": [[0, 1], [], [4]], "nkt": [0, 1, 2]}
        expected |= {"pair": LISTS[0].tolist()}
    empty_chunk = {
        name: (column[0][:0], column[1][:0]) if isinstance(column, tuple) else column[:0]
        for name, column in chunk.items()
    }
    out = Path(f"s3:a[1] b\\c/x::y*{suffix}")
    write_table(out, [empty_chunk, chunk, chunk], {"z_cut": 0.2})
    actual, metadata = read_table(tmp_path / out)
    for name, values in expected.items():
        assert actual[name] == values + values, name
    assert json.loads(metadata) == {"z_cut": 0.2}
    with pytest.raises(InputError, match="already holds another result"):
        check_output(out)
    write_table(tmp_path / f"empty{suffix}", [empty_chunk])
    assert read_table(tmp_path / f"empty{suffix}")[0]["event"] == []
    assert not list(tmp_path.rglob(".*"))


def test_csv_escapes_spreadsheet_formulas(tmp_path):
    texts = ["=1+1", "+1", "-1", "@A1", " =A1", "a=b"]
    write_table(tmp_path / "a.csv", [{"=name": np.array(texts), "x": -np.arange(6)}])
    assert read_table(tmp_path / "a.csv")[0] == {
        "'=name": [*(f"'{x}" for x in texts[:-1]), "a=b"],
        "x": [0, -1, -2, -3, -4, -5],
    }


@pytest.mark.parametrize(
    ("name", "chunk", "message"),
    [
        ("a.txt", SCALAR_COLUMNS, "must name a format: .parquet"),
        ("a", SCALAR_COLUMNS, "must name a format"),
        ("a.csv", {"kt": LISTS}, "CSV cannot hold the lists of kt"),
        ("a.root", {"pt/GeV": IMAGE}, "cannot name a branch 'pt/GeV'"),
    ],
)
def test_unsupported_suffix_or_column_is_rejected(tmp_path, name, chunk, message):
    with pytest.raises(InputError, match=message):
        write_table(tmp_path / name, [chunk])
    assert not list(tmp_path.iterdir())


def test_full_disk_raises_os_error_and_leaves_no_file(tmp_path):
    process = run_program(FULL_DISK_PROGRAM, *(tmp_path / f"a{suffix}" for suffix in SUFFIXES))
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.split() == ["EFBIG"] * 4 * len(SUFFIXES)
    assert not list(tmp_path.iterdir())


def test_full_disk_at_last_buffer_of_csv_leaves_no_metadata_file(tmp_path):
    program = """
import resource, sys
from pathlib import Path
import numpy as np
from jetjax.io.output import write_table

resource.setrlimit(resource.RLIMIT_FSIZE, (200, resource.RLIM_INFINITY))
write_table(Path(sys.argv[1]), [{"a": np.arange(200)}], {"b": 1})
"""
    assert "File too large" in run_program(program, tmp_path / "a.csv").stderr
    assert not list(tmp_path.iterdir())


def test_killed_write_leaves_no_file(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_RDWR))
    except AttributeError, OSError:
        pytest.skip("the file system has no O_TMPFILE")
    process = run_program(KILLED_PROGRAM, tmp_path / "a.parquet", "unnamed")
    assert process.returncode == -signal.SIGKILL, process.stderr
    assert not list(tmp_path.iterdir())


def test_repeated_write_removes_staging_directory_of_killed_write(tmp_path):
    """The killed process writes as on a file system without `O_TMPFILE`."""
    process = run_program(KILLED_PROGRAM, tmp_path / "a.parquet", "named")
    assert process.returncode == -signal.SIGKILL, process.stderr
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(os, "O_TMPFILE", raising=False)
        write_table(tmp_path / "a.parquet", [SCALAR_COLUMNS])
    assert [path.name for path in tmp_path.iterdir()] == ["a.parquet"]
