"""Mocks of the documented semantics of NFS and Lustre, and a Dask cluster that resizes."""

import errno
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import jetjax
from jetjax._runtime import files, jobs, locks
from jetjax._runtime.workers import map_on_workers
from jetjax.runs import checkpoints
from tests.toys import SIMPLE_TAGGER


@pytest.fixture
def nfs(monkeypatch, tmp_path):
    """Mock NFS's silly rename: an unlinked open file remains, hidden, until it is closed."""
    real_unlink = os.unlink
    real_rmdir = os.rmdir
    hidden_paths = []

    def is_open(path):
        for descriptor in Path("/dev/fd").iterdir():
            with suppress(OSError):
                if os.path.samestat(os.fstat(int(descriptor.name)), path.stat()):
                    return True
        return False

    def mock_unlink(name, *, dir_fd=None):
        path = Path(name) if dir_fd is None else Path(f"/dev/fd/{dir_fd}").resolve() / name
        if is_open(path):
            hidden_paths.append(path.rename(path.with_name(f".nfs{len(hidden_paths)}")))
        else:
            real_unlink(path)

    def mock_rmdir(directory, **options):
        for path in hidden_paths:
            if path.exists() and not is_open(path):
                real_unlink(path)
        real_rmdir(directory, **options)

    monkeypatch.setattr("os.unlink", mock_unlink)
    monkeypatch.setattr("os.rmdir", mock_rmdir)
    with (tmp_path / "probe").open("w"):
        (tmp_path / "probe").unlink()
    assert hidden_paths, "the mock does not work on this system"
    real_unlink(hidden_paths.pop())


def test_store_on_nfs_leaves_no_staging_directory(nfs, toy_file, tmp_path):
    jetjax.convert(toy_file, tmp_path / "store")
    assert len(jetjax.load(tmp_path / "store")) == 600
    assert [x.name for x in tmp_path.iterdir()] == ["store"]


@pytest.fixture
def no_flock(monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", raise_unsupported)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)


def test_live_lease_excludes_second_writer_and_error_names_it(no_flock, tmp_path):
    def acquire_lock():
        with locks.lock_directory(tmp_path, "run"):
            pass

    with locks.lock_directory(tmp_path, "run"), ThreadPoolExecutor() as pool:
        error = pool.submit(acquire_lock).exception()
    assert isinstance(error, jetjax.InputError)
    assert str(error).endswith(str(tmp_path / ".lock-lease"))


def test_lease_of_job_killed_on_another_node_is_taken_over(no_flock, tmp_path):
    lease = tmp_path / ".lock-lease"
    with locks.lock_directory(tmp_path, "run"):
        marker = lease.read_text()
    assert os.uname().nodename in marker
    tmp_path.mkdir()
    lease.write_text(marker.replace(os.uname().nodename, "another-node"))
    with locks.lock_directory(tmp_path, "run"):
        assert "another-node" not in lease.read_text()


def take_over_lease(directory):
    """Replace the lease's marker, as another node does after expiry, and return the content."""
    (directory / ".lock-lease").unlink()
    (directory / ".lock-lease").write_text("another node's marker")
    (directory / "progress.json").write_text("another node's work")
    return read_files(directory)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_training_stops_writing_after_losing_its_lease(no_flock, toys, tmp_path, monkeypatch):
    save = checkpoints.Checkpoints.save
    snapshots = []

    def save_and_lose_lease(*arguments):
        save(*arguments)
        snapshots.append(take_over_lease(tmp_path))

    monkeypatch.setattr(checkpoints.Checkpoints, "save", save_and_lose_lease)
    monkeypatch.setattr("jetjax.runs.writing.find_spec", lambda _: None)  # no TensorBoard log
    with pytest.raises(OSError, match="lease expired"):
        jetjax.train(SIMPLE_TAGGER, toys, tmp_path)
    assert [read_files(tmp_path)] == snapshots


@pytest.mark.parametrize("is_input_valid", [True, False])
def test_store_job_neither_commits_nor_cleans_up_after_losing_its_lease(
    no_flock, toys, tmp_path, is_input_valid
):
    snapshots = []

    def produce_results():
        snapshots.append(take_over_lease(tmp_path / ".store.partial"))
        if not is_input_valid:
            raise jetjax.InputError("invalid input")
        yield jobs.TaskResult(toys, {}, 1)

    with pytest.raises(OSError, match="lease expired"):
        jobs.copy_to_store(produce_results(), {}, (), tmp_path / "store")
    assert [read_files(tmp_path)] == snapshots


def test_wait_for_file_polls_until_visible_or_timeout(tmp_path):
    path = tmp_path / "run" / "metrics.json"
    path.parent.mkdir()
    threading.Timer(0.3, files.write_json, (path, 1)).start()
    files.wait_for_file(path)
    assert json.loads(path.read_text()) == 1
    with pytest.raises(jetjax.InputError, match="is not visible on this host after 0 s"):
        files.wait_for_file(tmp_path / "absent", timeout_seconds=0)


def test_map_on_workers_follows_dask_cluster_resizing():
    from distributed import LocalCluster, get_worker

    def run_task(index):
        time.sleep(0.1)
        return index, get_worker().name

    worker_counts = {2: 3, 35: 1}  # by the number of completed tasks
    options = {"processes": False, "protocol": "tcp", "dashboard_address": None}
    results = []
    with LocalCluster(n_workers=0, threads_per_worker=1, host="127.0.0.1", **options) as cluster:
        threading.Timer(0.5, cluster.scale, [1]).start()
        for result in map_on_workers(run_task, range(50), None, cluster.scheduler_address):
            results.append(result)
            if len(results) in worker_counts:
                cluster.scale(worker_counts[len(results)])
    indices, worker_names = zip(*results, strict=True)
    assert indices == tuple(range(50))
    assert len(set(worker_names)) == 3
