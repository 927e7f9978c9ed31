"""URLs as inputs, against a loopback server."""

import gzip
import logging
import shutil
import traceback

import fsspec
import numpy as np
import pytest

import jetjax
from jetjax import InputError
from jetjax._runtime.urls import format_source
from jetjax.io import store
from jetjax.runs.run import open_run
from jetjax.runs.run_data import load_test_source
from tests.commands import call_cli
from tests.file_writers import format_hepmc3_event, write_arrays
from tests.http_server import PASSWORD, TOKEN, serve_directory
from tests.table_data import JETS, LABELS, WIDE, assert_expected_jets
from tests.toys import make_toy_sample

TABLE_SUFFIXES = ["npz", "h5", "parquet", "root", "csv", "csv.gz"]
EVENT_FILES = {
    "hepmc/rivet_testApi.hepmc": {},
    "hepmc/sk_example_HS.hepmc.zst": {},
    "root/delphes_ttbar.root": {},
    "layouts/pfnano10.root": {"jets": "FatJet"},
    "root/pfnano_rntuple.root": {"particles": "PFCands"},
}
COLUMNS = {"px": "PX_*", "py": "PY_*", "pz": "PZ_*", "energy": "E_*"}
CONFIG = "files = {!r}\n[columns]\n" + "".join(f"{k} = {v!r}\n" for k, v in COLUMNS.items())
EVENT = format_hepmc3_event([(211, 50, 0, 0, 1)])


@pytest.fixture(scope="module")
def table_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    for suffix in TABLE_SUFFIXES[:-1]:
        write_arrays(directory / f"jets.{suffix}", WIDE)
    (directory / "jets.csv.gz").write_bytes(gzip.compress((directory / "jets.csv").read_bytes()))
    return directory


@pytest.fixture
def server(tmp_path, table_directory, monkeypatch):
    """A server of the tables, which checks that no download is left in the temporary directory."""
    shutil.copytree(table_directory, tmp_path / "www")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    with serve_directory(tmp_path / "www") as running:
        running.directory = tmp_path / "www"
        yield running
    assert not list((tmp_path / "temporary").glob("jetjax-*"))


def assert_no_credentials(text):
    assert not any(secret in text for secret in ("alice", PASSWORD, TOKEN[:6]))


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
@pytest.mark.parametrize("mode", ["ranges", "no_ranges", "no_length"])
def test_remote_table_has_all_jets(server, suffix, mode):
    server.modes = {mode}
    sample = jetjax.load(f"{server.url}/jets.{suffix}", columns=COLUMNS)
    assert_expected_jets(sample)
    assert (sample.name, server.downloads) == (f"{server.url}/jets.{suffix}", [f"/jets.{suffix}"])


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
@pytest.mark.parametrize(
    ("mode", "message"),
    [
        ("ranges", "connection closed"),
        ("no_length", r"received \d+ of \d+ bytes"),
        ("no_size", "no Content-Length|truncated or damaged"),
    ],
)
def test_truncated_table_raises(server, suffix, mode, message):
    server.modes = {"truncate", mode}
    with pytest.raises(InputError, match=f"^{server.url}/jets.{suffix}: .*({message})"):
        jetjax.load(f"{server.url}/jets.{suffix}", columns=COLUMNS)


def test_remote_npy_loads_and_truncated_one_raises(server):
    np.save(server.directory / "jets.npy", JETS.p4)
    columns = {name: f"array[{index}]" for index, name in enumerate(COLUMNS)}
    server.modes = {"no_ranges"}
    assert_expected_jets(jetjax.load(f"{server.url}/jets.npy", columns=columns))
    server.modes = {"truncate", "no_size"}
    with pytest.raises(InputError, match="truncated or damaged"):
        jetjax.load(f"{server.url}/jets.npy", columns=columns)


def test_compressed_text_needs_no_content_length(server):
    server.modes = {"no_size"}
    assert_expected_jets(jetjax.load(f"{server.url}/jets.csv.gz", columns=COLUMNS))


@pytest.mark.parametrize("name", EVENT_FILES)
def test_remote_events_convert_like_local_ones(server, shared, tmp_path, name):
    (server.directory / "events").symlink_to(shared / name)
    options = EVENT_FILES[name] | {"workers": 1}
    expected = jetjax.load(jetjax.convert(server.directory / "events", tmp_path / "a", **options))
    server.modes = {"truncate"}
    with pytest.raises(InputError, match="events: cannot be downloaded: the connection closed"):
        jetjax.convert(f"{server.url}/events", tmp_path / "b", **options)
    assert not list(tmp_path.glob("*b*"))
    server.modes, server.downloads = {"no_ranges"}, []
    actual = jetjax.load(jetjax.convert(f"{server.url}/events", tmp_path / "b", **options))
    assert len(actual)
    assert (actual.digest(), actual.origin) == (expected.digest(), expected.origin)
    assert server.downloads == ["/events"]


@pytest.mark.slow
def test_workers_cluster_root_files_whose_copies_are_deleted(server, shared, tmp_path, monkeypatch):
    monkeypatch.setattr("jetjax.workflows.convert.MAX_RETAINED_BYTES", 0)
    for name in ("a.delphes", "b.delphes"):
        (server.directory / name).symlink_to(shared / "root/delphes_ttbar.root")
    cuts = {"radius": 0.4, "pt_min": 10, "eta_max": 2.5}
    out = jetjax.convert(f"{server.url}/*.delphes", tmp_path / "a", workers=2, **cuts)
    assert len(jetjax.load(out)) == 2 * 70
    assert server.downloads.count("/a.delphes") == 2


def test_file_that_changes_during_conversion_raises(server, tmp_path, monkeypatch):
    monkeypatch.setattr("jetjax.workflows.convert.MAX_RETAINED_BYTES", 0)
    for name in ("a.hepmc", "b.hepmc"):
        (server.directory / name).write_bytes(2 * EVENT)
    monkeypatch.setattr(  # called between inspection and conversion
        "jetjax.simulation.reconstruction.validate_detector",
        lambda *_: (server.directory / "b.hepmc").write_bytes(EVENT),
    )
    with pytest.raises(InputError, match=r"b\.hepmc: changed on the server"):
        jetjax.convert(f"{server.url}/*.hepmc", tmp_path / "out", workers=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_remote_lhe_is_showered_like_local_one(server, shared, tmp_path, capsys):
    source = server.directory / "events.lhe"
    text = (shared / "lhe/powheg-box-v2-trijet.lhe").read_text()
    source.write_text("</event>".join([*text.split("</event>")[:3], "\n</LesHouchesEvents>\n"]))
    url = server.get_private_url("events.lhe")
    command = ("generate", "--lhe", url, "--pt-min", 2, "--workers", 1, "--out", tmp_path / "b")
    server.modes = {"private", "truncate"}
    status, _, errors = call_cli(capsys, *command)
    assert (status, errors.count("\n")) == (1, 1)
    server.modes = {"private", "no_ranges"}
    assert call_cli(capsys, *command)[0] == 0
    local = jetjax.generate(None, None, tmp_path / "a", lhe=source, pt_min=2, workers=1)
    assert store.read_manifest(tmp_path / "b") == store.read_manifest(local)


def test_configs_list_urls_and_may_be_remote(server, tmp_path):
    (tmp_path / "local.toml").write_text(CONFIG.format(f"{server.url}/jets.root"))
    assert_expected_jets(jetjax.load(tmp_path / "local.toml"))
    (server.directory / "remote.toml").write_text(CONFIG.format(["jets.h5"]))
    server.modes = {"private"}
    assert_expected_jets(jetjax.load(server.get_private_url("remote.toml")))


def test_glob_matches_in_order_and_failed_listing_raises(server):
    for index, name in enumerate(["run1/b", "run2/a", "run2/c", "run2/.d", "other/e"]):
        (server.directory / name).parent.mkdir(exist_ok=True)
        np.savez(server.directory / f"{name}.npz", p4=JETS.p4[:1], index=[index])
    assert jetjax.load(f"{server.url}/run*/*.npz").per_jet["index"].tolist() == [0, 1, 2]
    with pytest.raises(InputError, match=r"/\*\.absent: no file matches"):
        jetjax.load(f"{server.url}/*.absent")
    (server.directory / "forbidden").mkdir()
    with pytest.raises(InputError, match="HTTP status 403"):
        jetjax.load(f"{server.url}/*/*.npz")


def test_other_fsspec_protocols_load(table_directory):
    path = table_directory / "jets.parquet"
    fsspec.filesystem("memory").pipe("/bucket/jets.parquet", path.read_bytes())
    for url in ("memory://bucket/jets.parquet", "memory://bucket/*.parquet", path.as_uri()):
        assert_expected_jets(jetjax.load(url, columns=COLUMNS))
    with pytest.raises(InputError, match=r"^unknown://a/b\.root: .*Protocol not known"):
        jetjax.load("unknown://a/b.root")


def test_remote_store_loads_and_missing_shard_raises(server):
    expected = jetjax.Sample(JETS, LABELS, radius=0.8)
    directory = jetjax.save(expected, server.directory / "top_0.8")
    assert jetjax.load(f"{server.url}/top_0.8").digest() == expected.digest()
    (directory / "jets-00000.parquet").unlink()
    with pytest.raises(InputError, match=r"jets-00000\.parquet: cannot be downloaded"):
        jetjax.load(f"{server.url}/top_0.8/")


@pytest.mark.parametrize(
    ("name", "mode", "message"),
    [
        ("absent.npz", "ranges", "HTTP status 404"),
        ("forbidden", "ranges", "HTTP status 403"),
        ("jets.npz", "truncate", "connection closed"),
        ("jets.npz", "stall", "timed out"),
        ("jets.npz", "stopped", "Cannot connect"),
        ("jets.toml", "ranges", "unknown field"),
    ],
)
def test_failure_is_one_line_without_credentials(server, capsys, monkeypatch, name, mode, message):
    server.modes = {"private", mode}
    (server.directory / "jets.toml").write_text("file = 'jets.npz'")
    if mode == "stall":
        monkeypatch.setattr("jetjax.io.remote.TIMEOUT_SECONDS", 0.2)
    if mode == "stopped":
        server.shutdown()
        server.server_close()
    url = server.get_private_url(name)
    with pytest.raises(InputError, match=message) as raised:
        jetjax.load(url)
    assert_no_credentials("".join(traceback.format_exception(raised.value)))
    assert call_cli(capsys, "info", url) == (1, "", f"jetjax: {raised.value}\n")
    assert str(raised.value).startswith(f"{server.url}/{name}: ")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://host:8080/a@b/c.root#token", "https://host:8080/a@b/c.root"),
        ("https://token@host/c.root?a=b@c", "https://host/c.root"),
        ("https://me:p/a? s@s@host/c.root?token", "https://host/c.root"),
        ("root://me@host//store/c.root?authz=Bearer x", "root://host//store/c.root"),
        ("zip://c.csv::https://me:pass@host/a.zip?token", "zip://c.csv::https://host/a.zip"),
        ("local/what?.root", "local/what?.root"),
    ],
)
def test_format_source_removes_only_credentials(url, expected):
    assert format_source(url) == expected


def test_usage_error_omits_credentials(server, capsys):
    status, _, errors = call_cli(capsys, "demo", server.get_private_url("jets.npz"))
    assert (status, f"{server.url}/jets.npz" in errors) == (2, True)
    assert_no_credentials(errors)


def test_url_as_output_is_rejected(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="must be a local path") as raised:
        jetjax.save(jetjax.Sample(JETS), server.get_private_url("store"))
    assert_no_credentials(str(raised.value))


@pytest.mark.slow
def test_commands_read_urls_and_record_no_credentials(server, tmp_path, capsys, caplog):
    caplog.set_level(logging.INFO, "jetjax")
    sample = make_toy_sample(200)
    np.savez(server.directory / "toys.npz", p4=sample.jets.p4, label=sample.labels, radius=0.8)
    url, out = server.get_private_url("toys.npz"), tmp_path / "out"
    server.modes = {"private"}
    for command in (
        ("info", url),
        ("convert", url, "--out", out / "store"),
        ("features", url, "--set", "angularities", "--out", out / "features.h5"),
        ("train", "nbody", url, "--m", 2, "--epochs", 1, "--out", out / "run"),
        ("predict", out / "run", url, "--out", out / "scores.csv"),
    ):
        status, output, errors = call_cli(capsys, *command)
        assert status == 0, errors
        assert_no_credentials(output + errors)
    for path in filter(lambda x: x.is_file(), out.rglob("*")):
        assert_no_credentials(path.read_bytes().decode("latin-1"))
    assert jetjax.read_settings(out / "run/settings.toml")["data"] == [f"{server.url}/toys.npz"]
    server.modes = set()
    assert len(load_test_source(open_run(out / "run"))) == 200
