"""Multi-process jobs: initialization, and collectives on Python objects."""

import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jetjax._runtime import launchers
from jetjax.errors import InputError


def join_hosts(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None
) -> None:
    """Initialize JAX for a multi-process job. Call it in each process, before any other JAX call.

    Under `srun` or `mpirun` and on a TPU pod it needs no arguments. Elsewhere, without arguments,
    it does nothing. The GPUs of a host are divided equally among its processes.

    Args:
        coordinator: "host:port" of process 0, which listens only on this address.
        processes: the number of processes in the job.
        process_id: the index of this process, from 0.
    """
    topology = launchers.detect_topology()
    if topology and (processes, process_id) == (None, None):
        if topology.process_count == 1:
            return
        processes, process_id = topology.process_count, topology.rank
        coordinator = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
        coordinator = coordinator or topology.coordinator
        if coordinator is None:
            raise InputError(
                "the launcher does not name the host of process 0; give `coordinator` as HOST:PORT"
            )
    elif (coordinator, processes, process_id) == (None, None, None):
        if not launchers.is_tpu_pod():
            return
    elif coordinator is None or processes is None or process_id is None:
        raise InputError("give all of `coordinator`, `processes` and `process_id`, or none")
    elif not 0 <= process_id < processes:
        raise InputError(f"`process_id` must be from 0 to {processes - 1}, not {process_id}")
    if coordinator and not coordinator.rpartition(":")[2].isdigit():
        raise InputError(f"`coordinator` must be HOST:PORT, not {coordinator!r}")
    gpu_ids = launchers.select_local_gpus(topology)
    bind_address = _select_bind_address(coordinator) if coordinator and process_id == 0 else None
    # The preemption service would catch SIGTERM and let the process continue.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        coordinator, processes, process_id, gpu_ids, coordinator_bind_address=bind_address
    )


def _select_bind_address(coordinator: str) -> str:
    """Return the address that process 0 listens on, or raise if the others could not reach it.

    JAX's default is every interface, and its coordination service has no authentication.
    """
    if override := os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"):
        return override
    host = coordinator.rpartition(":")[0].strip("[]")
    addresses = _resolve_local_addresses(host)
    # Debian resolves a host's own name to 127.0.1.1, which no other host can reach.
    if any(host in ("localhost", address) or not _is_loopback(address) for address in addresses):
        return coordinator
    cause = f"resolves to loopback ({addresses[0]}) on" if addresses else "is not an address of"
    raise InputError(
        f"the coordinator {host!r} {cause} the host of process 0; give `coordinator` "
        "with an address of that host that the others can reach, or set "
        "JAX_COORDINATOR_BIND_ADDRESS to the local ADDRESS:PORT to listen on"
    )


def _resolve_local_addresses(host: str) -> list[str]:
    """Return the IP addresses of `host` that belong to this machine."""
    addresses = []
    with suppress(socket.gaierror):
        for family, *_, socket_address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family) as probe:
                probe.bind(socket_address)
                addresses.append(str(socket_address[0]))
    return addresses


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def is_primary() -> bool:
    """Return whether this is process 0, the only one that writes files."""
    return jax.process_index() == 0


def gather_results[Result](function: Callable[[], Result]) -> list[Result]:
    """Call `function` in every process, and return all results in rank order.

    This is a collective: every process must call it. An `InputError` or `OSError` in one process
    is raised in all, so that none blocks.
    """
    if jax.process_count() == 1:
        return [function()]
    try:
        local_result: Any = function()
    except (InputError, OSError) as error:
        local_result = error
    message = np.frombuffer(pickle.dumps(local_result), np.uint8)
    max_length = multihost_utils.process_allgather(len(message)).max()
    padded_length = 1 << int(max_length).bit_length()  # a power of 2 limits recompilation
    padded = np.pad(message, (0, padded_length - len(message)))
    results = list(map(pickle.loads, multihost_utils.process_allgather(padded)))
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def broadcast_from_primary[Result](function: Callable[[], Result]) -> Result:
    """Call `function` in process 0 only, and return its result in every process.

    Use it to read files too: on a shared file system, other hosts see a new file only later.
    """
    results: Any = gather_results(lambda: function() if is_primary() else None)
    return results[0]


def map_sharded[Result](function: Callable[[np.ndarray], Result], rows: np.ndarray) -> Result:
    """Return `function(rows)`, a pytree with one row per index, computing one shard per process."""
    local_rows = np.array_split(rows, jax.process_count())[jax.process_index()]
    shards = gather_results(lambda: function(local_rows))
    if len(shards) == 1:
        return shards[0]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *shards)


@contextmanager
def defer_sigterm() -> Iterator[threading.Event]:
    """Make SIGTERM only set the yielded event, and raise the signal again on exit if it is set."""
    received = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)
        if received.is_set():
            signal.raise_signal(signal.SIGTERM)
