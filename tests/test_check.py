"""`jetjax check` passes on a correct device, and fails if any one jet is wrong."""

import json
import logging
import sys
import threading
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jetjax
from jetjax._compile import target_platform
from jetjax.data.synthetic import make_synthetic_jets
from jetjax.diagnostics.check_cases import FEATURES, CheckCase, Outputs, Program
from jetjax.nets import DenseNet
from jetjax.workflows.check import _DEFAULT_MATMUL_PRECISIONS, _compute_errors
from tests.commands import call_cli


def is_device_program():
    return target_platform.value == "cpu"


def check_feature(monkeypatch, feature):
    monkeypatch.setitem(FEATURES, "custom", feature)
    (result,) = jetjax.check(only=["custom"]).findings
    return result


def test_check_writes_report_without_physics_libraries(capsys, monkeypatch, tmp_path):
    for library in ("pythia8mc", "fastjet", "awkward", "uproot"):
        monkeypatch.setitem(sys.modules, library, None)
    status, output, _ = call_cli(
        capsys, "check", "--only", "trim", "--json", tmp_path / "report.json"
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert (status, report["agrees"], len(report["devices"])) == (0, True, 2)
    assert report["findings"][0]["seconds"] > 0
    assert "None of 1 disagree" in output


def test_check_exits_with_status_1_on_a_one_percent_error(capsys, monkeypatch):
    monkeypatch.setitem(FEATURES, "scaled", lambda jets: jets.pt * (1 + 0.01 * is_device_program()))
    status, output, _ = call_cli(capsys, "check", "--only", "scaled")
    assert status == 1
    assert "DISAGREES" in output


@pytest.mark.parametrize("wrong_value", [0.0, np.nan])
def test_check_fails_if_one_jet_is_wrong(monkeypatch, wrong_value):
    def compute_pt(jets):
        return jets.pt.at[5].set(wrong_value) if is_device_program() else jets.pt

    result = check_feature(monkeypatch, compute_pt)
    assert not result.agrees
    assert result.value_error > 0.5


def test_check_runs_one_case_at_a_time_on_an_accelerator(monkeypatch):
    barrier, overlaps = threading.Barrier(2), []

    def build_program(devices, variant):
        def compute_outputs(executable, arguments):
            if variant != "reference":
                with suppress(threading.BrokenBarrierError):
                    overlaps.append(barrier.wait(timeout=1))
            return Outputs(*np.ones((2, 16)))

        return Program(jax.jit(jnp.negative), lambda jets: (1.0,), compute_outputs, 16)

    cases = [CheckCase("feature", name, build_program) for name in ("first", "second")]
    monkeypatch.setattr("jetjax.workflows.check.iterate_cases", lambda: cases)
    monkeypatch.setattr("jetjax.workflows.check.cpu_count", lambda: 2)
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    assert jetjax.check().agrees
    assert not overlaps


def test_check_compares_every_copy_of_a_jet():
    expected = Outputs(*np.random.default_rng(0).uniform(1, 2, (2, 16, 3)))
    copies = Outputs(*np.tile(expected, (1, 4, 1)))
    copies.gradients[50] = 0
    assert np.argwhere(_compute_errors(copies, expected)).tolist() == [[1, 50]]


def test_check_excludes_only_the_jet_at_a_near_tie(monkeypatch):
    threshold = make_synthetic_jets(16, 40).pt[3]

    def apply_threshold(jets):
        rounding = 1 - 3e-7 if is_device_program() else 1 + 3e-7
        return jets.pt * jnp.where(jets.pt * rounding > threshold, 2, 1)

    result = check_feature(monkeypatch, apply_threshold)
    assert (result.agrees, result.compared_jet_count) == (True, 15)


def test_check_fails_if_no_jet_is_stable(monkeypatch):
    result = check_feature(monkeypatch, lambda jets: jnp.sin(1e4 * jets.pt))
    assert (result.agrees, result.compared_jet_count) == (False, 0)


def test_check_logs_an_exception_and_runs_the_other_cases(monkeypatch, caplog):
    monkeypatch.setitem(FEATURES, "invalid", partial(jetjax.features.nsubjettiness, n=0))
    with caplog.at_level(logging.INFO, "jetjax"):
        valid, invalid = jetjax.check(only=["jet_charge", "invalid"]).findings
    assert (valid.agrees, invalid.agrees) == (True, False)
    assert invalid.exception.startswith("InputError")
    assert "jet_charge, padded length 40, float32: agrees" in caplog.text


def test_training_is_checked_at_default_precision_in_bfloat16_and_in_float32(monkeypatch):
    monkeypatch.setitem(_DEFAULT_MATMUL_PRECISIONS, "cpu", "tf32")
    precisions, call_net = set(), DenseNet.__call__

    def record_precision(net, inputs):
        precisions.add((is_device_program(), jax.config.jax_default_matmul_precision))
        return call_net(net, inputs)

    monkeypatch.setattr(DenseNet, "__call__", record_precision)
    default, bfloat16, float32 = jetjax.check(only=["tjet"]).findings
    assert precisions == {(False, "highest"), (True, None), (True, "highest")}
    assert (default.precision, default.agrees) == ("tf32", True)
    assert (float32.precision, float32.agrees) == ("float32", True)
    assert (bfloat16.precision, bfloat16.agrees) == ("bfloat16", True)
    assert float32.gradient_error < 1e-4 < bfloat16.gradient_error


def test_training_check_fails_at_every_precision_if_one_jet_is_wrong(monkeypatch):
    call_net = DenseNet.__call__

    def corrupt_one_jet(net, inputs):
        return call_net(net, inputs.at[1].set(inputs[2]) if is_device_program() else inputs)

    monkeypatch.setattr(DenseNet, "__call__", corrupt_one_jet)
    results = jetjax.check(only=["tjet"]).findings
    assert [(result.agrees, result.exception) for result in results] == [(False, None)] * 2


@pytest.mark.slow
def test_bucketed_tagger_and_clustering_agree_on_the_cpu():
    results = jetjax.check(only=["pfn", "cluster"]).findings
    assert {result.kind for result in results} == {"training", "scoring", "feature"}
    assert [result for result in results if not result.agrees] == []


@pytest.mark.release
def test_every_case_agrees_on_the_cpu():
    assert [result for result in jetjax.check().findings if not result.agrees] == []
