"""Multiple devices and processes, kills, and full disks. Every socket binds to loopback."""

import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax._runtime.locks import lock_directory
from tests.commands import build_command, start_process, wait_for_process
from tests.test_generation import FAST_RECIPE

WORKER_COMMAND = sys.executable, Path(__file__).with_name("training_worker.py")


def start_training(*arguments, device_count=1):
    return start_process(*WORKER_COMMAND, *arguments, devices=device_count)


def read_logits(run_directory):
    return jetjax.Run(run_directory).test_scores["logit"]


def read_losses(run_directory):
    return [epoch.train_loss for epoch in jetjax.Run(run_directory).history]


def assert_killed(process):
    stderr = process.communicate(timeout=300)[1]
    assert process.returncode == -signal.SIGKILL, stderr


@pytest.fixture(scope="module")
def reference_runs(toy_file, tmp_path_factory):
    """Uninterrupted runs on one device."""
    directory = tmp_path_factory.mktemp("reference_runs")
    wait_for_process(start_training(toy_file, directory, "--taggers", "dense", "cnn"))
    return directory


@pytest.mark.slow
def test_logits_are_independent_of_device_count(toy_file, reference_runs, tmp_path):
    wait_for_process(
        start_training(toy_file, tmp_path, "--taggers", "dense", "cnn", device_count=4)
    )
    for name in ("dense", "cnn"):
        expected = read_logits(reference_runs / name)
        assert expected.std() > 0.01
        assert_allclose(read_logits(tmp_path / name), expected, atol=1e-4)


@pytest.mark.release
def test_2pcnn_logits_are_independent_of_device_count(toy_file, tmp_path):
    for device_count in (1, 4):
        directory = tmp_path / str(device_count)
        wait_for_process(
            start_training(toy_file, directory, "--taggers", "2pcnn", device_count=device_count)
        )
    assert_allclose(read_logits(tmp_path / "4/2pcnn"), read_logits(tmp_path / "1/2pcnn"), atol=1e-4)


@pytest.mark.slow
def test_two_processes_checkpoint_on_sigterm_and_resume(
    request, toy_file, reference_runs, tmp_path
):
    """They resume under a real `mpirun`, if one is installed."""

    def start_two_processes(*second_process_options):
        with socket.create_server(("127.0.0.1", 0)) as server:
            coordinator = f"127.0.0.1:{server.getsockname()[1]}"
        arguments = toy_file, tmp_path, "--coordinator", coordinator, "--processes", 2
        processes = [
            start_training(*arguments, "--process-id", 0, device_count=2),
            start_training(*arguments, "--process-id", 1, *second_process_options, device_count=2),
        ]
        for process in processes:
            request.addfinalizer(process.kill)
        return processes

    processes = start_two_processes("--sigterm")
    stderrs = [process.communicate(timeout=200)[1] for process in processes]
    assert [abs(x.returncode) % 128 for x in processes] == [signal.SIGTERM] * 2, stderrs
    # An epoch has 11 steps, and a dispatch has 4.
    assert "SIGTERM at step 15" in stderrs[0]
    assert (tmp_path / "dense/checkpoints/15").is_dir()
    if mpirun := shutil.which("mpirun"):
        options = "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2
        output = wait_for_process(
            start_process(mpirun, *options, *WORKER_COMMAND, toy_file, tmp_path, devices=2)
        )
    else:
        output = "".join(map(wait_for_process, start_two_processes()))
    assert output.count("on 4 devices") == 2
    assert_allclose(
        read_logits(tmp_path / "dense"), read_logits(reference_runs / "dense"), atol=1e-4
    )


@pytest.mark.slow
def test_repeatedly_killed_run_equals_uninterrupted_run(toy_file, reference_runs, tmp_path):
    # An epoch has three saves. These kills hit the first, one within an epoch, and one at its end.
    for save_number in (1, 2, 5):
        assert_killed(start_training(toy_file, tmp_path, "--kill-at-save", save_number))
    with pytest.raises(jetjax.InputError, match="is unfinished"):
        jetjax.load_tagger(tmp_path / "dense")
    wait_for_process(start_training(toy_file, tmp_path))
    assert_array_equal(read_logits(tmp_path / "dense"), read_logits(reference_runs / "dense"))
    assert read_losses(tmp_path / "dense") == read_losses(reference_runs / "dense")
    assert len(list((tmp_path / "dense/checkpoints").iterdir())) == 2
    assert [path.name for path in (tmp_path / "dense").rglob(".*")] == [".lock"]


@pytest.mark.slow
def test_four_device_run_survives_full_disk_and_resumes_on_one(toy_file, reference_runs, tmp_path):
    assert_killed(start_training(toy_file, tmp_path, "--kill-at-save", 5, device_count=4))
    process = start_training(toy_file, tmp_path, "--max-file-bytes", 50_000)
    stderr = process.communicate(timeout=300)[1]
    assert "OSError: [Errno 27] File too large" in stderr
    assert stderr.count("Traceback") == 1, stderr  # the program's own, and none from asyncio
    assert any(path.name.isdigit() for path in (tmp_path / "dense/checkpoints").iterdir())
    wait_for_process(start_training(toy_file, tmp_path))
    assert_allclose(
        read_logits(tmp_path / "dense"), read_logits(reference_runs / "dense"), atol=1e-3
    )


@pytest.mark.release
def test_killed_generation_resumes(tmp_path):
    recipe = tmp_path / "quick.toml"
    recipe.write_text(FAST_RECIPE)
    out = tmp_path / "out"
    arguments = build_command("generate", recipe, "--jets", 2500, "--workers", 1, "--out", out)
    for pattern in ("origin.json", "00000000.json", "*00000002.parquet"):
        process = start_process(*arguments)
        while not list(tmp_path.glob(f".out.partial/{pattern}")) and process.poll() is None:
            time.sleep(0.001)
        process.kill()
        assert_killed(process)
        assert not out.exists()
    assert "Resuming after" in wait_for_process(start_process(*arguments))
    uninterrupted = jetjax.generate(recipe, 2500, tmp_path / "uninterrupted", workers=1)
    assert jetjax.load(out).digest() == jetjax.load(uninterrupted).digest()
    assert not (tmp_path / ".out.partial").exists()


def test_second_writer_to_one_output_is_rejected(toys, tmp_path):
    with (
        lock_directory(tmp_path / "run", "run"),
        pytest.raises(jetjax.InputError, match="another command"),
    ):
        jetjax.train("nbody", toys, tmp_path / "run")
    with lock_directory(tmp_path / ".out.partial", "out"):
        with pytest.raises(jetjax.InputError, match="another command"):
            jetjax.generate("w", 5, tmp_path / "out")
        with pytest.raises(jetjax.InputError, match="another command"):
            jetjax.save(toys, tmp_path / "out")
