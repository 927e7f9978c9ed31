"""The accelerator benchmark records a failing task, and still runs the others."""

import sys
from pathlib import Path

from benchmarks.accelerator.scheduler import Job, run_jobs

WORKER_SCRIPT = """
import os, sys, time
from benchmarks.accelerator.scheduler import run_worker

def generate_records(pause_others):
    with pause_others():
        {statement}
    yield {{"value": 1}}

run_worker(int(sys.argv[1]), generate_records)
"""


def run_statements(statements, timeout_seconds):
    scripts = {name: WORKER_SCRIPT.format(statement=code) for name, code in statements.items()}
    jobs = [Job(name, [sys.executable, "-c", script]) for name, script in scripts.items()]
    records = {}
    run_jobs(jobs, 2, timeout_seconds, records.__setitem__)
    return records


def test_exception_and_crash_are_recorded_without_stopping_other_jobs(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1])
    statements = {"raises": "1 / 0", "crashes": "os._exit(3)", "succeeds": "pass"}
    assert run_statements(statements, timeout_seconds=60) == {
        "raises": {"error": "ZeroDivisionError: division by zero"},
        "crashes": {"error": "the process died (exit status 3)"},
        "succeeds": {"value": 1},
    }


def test_running_and_pending_jobs_are_recorded_at_the_timeout(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1])
    records = run_statements(dict.fromkeys("abc", "time.sleep(60)"), timeout_seconds=1)
    assert [records[name]["error"].split()[0] for name in "abc"] == ["timeout"] * 3
