"""Worker processes that compile concurrently, and are timed one at a time."""

import os
import signal
import subprocess
import sys
import time
import traceback
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

MAX_LARGE_JOBS = 4
MAX_EXCLUSIVE_SECONDS = 60  # so that a kernel that hangs does not use up the whole timeout


class Job(NamedTuple):
    """`command` gets a file descriptor as its last argument, to pass to `run_worker`."""

    name: str
    command: list[str]
    is_large: bool = False


class Worker(NamedTuple):
    job: Job
    process: subprocess.Popen

    def send_signal(self, number):
        """Signal the worker's process group, which includes the compilers that it started."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


def run_worker(descriptor, generate_records):
    """Send the scheduler each record of `generate_records(pause_others)`, or its exception.

    Inside `with pause_others():`, all other workers are paused.
    """
    connection = Connection(descriptor)

    @contextmanager
    def pause_others():
        connection.send("acquire")
        connection.recv()
        try:
            yield
        finally:
            connection.send("release")

    try:
        for record in generate_records(pause_others):
            connection.send(record)
    except Exception as error:
        traceback.print_exc()
        connection.send({"error": f"{type(error).__name__}: {error}"[:2000]})
    connection.send("done")


def run_jobs(jobs, max_workers, timeout_seconds, write_record):
    """Run `jobs`, and call `write_record(name, record)` for each result, failure and timeout."""
    deadline, pending, workers = time.monotonic() + timeout_seconds, list(jobs), {}

    def start_pending_jobs():
        for job in list(pending):
            large_count = sum(worker.job.is_large for worker in workers.values())
            if len(workers) < max_workers and large_count + job.is_large <= MAX_LARGE_JOBS:
                pending.remove(job)
                connection, child_connection = Pipe()
                with child_connection:
                    descriptor = child_connection.fileno()
                    command = [*job.command, str(descriptor)]
                    process = subprocess.Popen(command, pass_fds=[descriptor], process_group=0)
                workers[connection] = Worker(job, process)

    def stop_worker(connection, error=None):
        worker = workers.pop(connection)
        worker.send_signal(signal.SIGKILL)
        status = worker.process.wait()
        connection.close()
        if error:
            write_record(worker.job.name, {"error": f"{error} (exit status {status})"})

    def grant_exclusive_access(connection):
        others = [worker for other, worker in workers.items() if other is not connection]
        for worker in others:
            worker.send_signal(signal.SIGSTOP)
        try:
            connection.send("granted")
            if not connection.poll(min(MAX_EXCLUSIVE_SECONDS, deadline - time.monotonic())):
                stop_worker(connection, "timeout during the measurement")
        finally:
            for worker in others:
                worker.send_signal(signal.SIGCONT)

    def handle_message(connection):
        try:
            match connection.recv():
                case "acquire":
                    grant_exclusive_access(connection)
                case "done":
                    stop_worker(connection)
                case dict(record):
                    write_record(workers[connection].job.name, record)
        except EOFError, ConnectionError:
            stop_worker(connection, "the process died")

    previous_handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    try:
        while (pending or workers) and time.monotonic() < deadline:
            start_pending_jobs()
            for connection in wait(workers, deadline - time.monotonic()):
                if time.monotonic() < deadline:
                    handle_message(connection)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        for connection in list(workers):
            stop_worker(connection, "timeout")
    for job in pending:
        write_record(job.name, {"error": "timeout before the task started"})
