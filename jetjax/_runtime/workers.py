"""An ordered map on local worker processes or on a Dask cluster."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import islice
from typing import Any

from joblib import Parallel, cpu_count, delayed, parallel_config

from jetjax._runtime.progress import log
from jetjax.errors import InputError

_CLUSTER_POLL_SECONDS = 1.0  # between queries of the cluster's thread count
_WORKER_DIED_MESSAGE = "a worker died, perhaps out of memory; repeat the command to resume"


def map_on_workers[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int | None,
    scheduler: str | None,
) -> Iterator[Result]:
    """Yield `function(item)` in order, computed in parallel.

    Args:
        workers: the maximum number of concurrent calls. None uses every core, or the whole cluster.
        scheduler: the address of a Dask scheduler, or None for local processes.
    """
    if scheduler is not None:
        yield from _map_on_cluster(function, iter(items), workers, scheduler)
        return
    pool_options = {"initializer": _exit_with_parent, "initargs": (os.getpid(),)}
    try:
        with parallel_config("loky", n_jobs=workers or cpu_count(), **pool_options):
            pool = Parallel(return_as="generator", batch_size=1, max_nbytes=None)
            yield from pool(map(delayed(function), items))
    except BrokenProcessPool as error:
        raise OSError(_WORKER_DIED_MESSAGE) from error


def _map_on_cluster[Item, Result](
    function: Callable[[Item], Result], items: Iterator[Item], workers: int | None, scheduler: str
) -> Iterator[Result]:
    """Submit two tasks per thread as the cluster resizes; joblib would count threads only once."""
    try:
        from distributed import Client, KilledWorker, wait
    except ImportError as error:
        raise InputError("`scheduler` needs Dask; install jetjax with its 'dask' extra") from error
    try:
        client = Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{scheduler}: cannot connect to a Dask scheduler: {error}") from error
    pending = deque[Any]()
    had_workers = True
    with client, client.as_current():
        while True:
            thread_count = sum(client.nthreads().values())
            if had_workers and not thread_count:
                log.info("Waiting for workers at %s", scheduler)
            had_workers = thread_count > 0
            max_pending = max(1, min(2 * thread_count, workers or 2 * thread_count))
            next_items = islice(items, max(0, max_pending - len(pending)))
            pending.extend(client.submit(function, item, pure=False) for item in next_items)
            if not pending:
                return
            with suppress(TimeoutError):
                wait(pending[0], _CLUSTER_POLL_SECONDS)
            try:
                while pending and pending[0].done():
                    yield pending.popleft().result()
            except KilledWorker as error:
                raise OSError(_WORKER_DIED_MESSAGE) from error


def _exit_with_parent(parent_pid: int) -> None:
    """Start a thread that ends this worker if the process `parent_pid` is killed."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()
