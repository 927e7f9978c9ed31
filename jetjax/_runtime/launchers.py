"""The process topology of a job, from the environment variables of `srun`, `mpirun` or a TPU pod.

JAX's own detection is not enough: it gives every process one GPU, it needs mpi4py under Open MPI 5,
and it binds the coordinator that it selects to every interface.
"""

import os
import re
import zlib
from math import ceil
from pathlib import Path
from typing import NamedTuple

from jetjax.errors import InputError

_PORT_RANGE = range(61440, 65536)  # the same as JAX's
_LOOPBACK = "127.0.0.1"
_ORTE_URI_VARIABLE = "OMPI_MCA_orte_hnp_uri"


class ProcessTopology(NamedTuple):
    """The rank of this process and the process count, in the job and on this host.

    Attributes:
        coordinator: "host:port" of process 0, or None if the launcher does not reveal it.
    """

    rank: int
    process_count: int
    local_rank: int
    local_process_count: int
    coordinator: str | None


def detect_topology() -> ProcessTopology | None:
    """Return the topology, or None without a launcher. `mpirun` takes precedence over Slurm."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return _read_mpirun_topology()
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return _read_srun_topology()
    return None


def is_tpu_pod() -> bool:
    """Return whether this is a TPU job on several hosts. Importing JAX sets `TPU_ML_PLATFORM`."""
    if "TPU_ML_PLATFORM" not in os.environ:
        return False
    workers = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES")
    if workers is not None:
        return "," in workers or "MEGASCALE_COORDINATOR_ADDRESS" in os.environ
    return "TPU_SKIP_MDS_QUERY" not in os.environ  # JAX then queries Google's metadata server


def select_local_gpus(topology: ProcessTopology | None) -> list[int] | None:
    """Return `local_device_ids` for JAX: an equal part of the host's GPUs.

    An empty list selects all visible GPUs, and None defers to `JAX_LOCAL_DEVICE_IDS`.
    """
    if "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    if topology is None or topology.local_process_count == 1 or _has_slurm_gpu_binding():
        return []
    gpu_count = _count_visible_gpus()
    gpus_per_process, remainder = divmod(gpu_count, topology.local_process_count)
    if gpus_per_process and remainder:
        raise InputError(
            f"{topology.local_process_count} processes on a host cannot share its {gpu_count} GPUs "
            "evenly; start one process per host or one per GPU"
        )
    first_gpu = topology.local_rank * gpus_per_process
    return list(range(first_gpu, first_gpu + gpus_per_process))


def _has_slurm_gpu_binding() -> bool:
    if "OMPI_COMM_WORLD_SIZE" in os.environ:  # srun started only mpirun's daemons
        return False
    return "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")


def _count_visible_gpus() -> int:
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if name in os.environ:
            return len(re.findall(r"[^,]+", os.environ[name]))
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def _read_srun_topology() -> ProcessTopology:
    rank, process_count, local_rank, node_index = (
        int(os.environ.get(f"SLURM_{name}", 0))
        for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID")
    )
    # Slurm writes [2, 2, 2, 1] as "2(x3),1".
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks_per_node = [int(tasks) for tasks, repeats in groups for _ in range(int(repeats or 1))]
    if tasks_per_node:
        local_count = tasks_per_node[node_index]
    else:
        local_count = ceil(process_count / int(os.environ["SLURM_STEP_NUM_NODES"]))
    host = _LOOPBACK if local_count == process_count else _get_first_slurm_node()
    step_id = f"{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_STEP_ID')}"
    coordinator = _format_coordinator(host, step_id)
    return ProcessTopology(rank, process_count, local_rank, local_count, coordinator)


def _get_first_slurm_node() -> str:
    """Return the first host of the step's node list: "node007" of "node[007-009,012],gpu1"."""
    node_list = os.environ.get("SLURM_STEP_NODELIST", "")
    return re.sub(r"\[(\d+)[^]]*]", r"\1", node_list).split(",")[0]


def _read_mpirun_topology() -> ProcessTopology:
    rank, process_count, local_rank, local_count = (
        int(os.environ[f"OMPI_COMM_WORLD_{name}"])
        for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    )
    # Both identify the job and mpirun's host, in Open MPI 4 and 5 respectively.
    job_id = os.environ.get(_ORTE_URI_VARIABLE) or os.environ.get("PMIX_NAMESPACE", "")
    host = _LOOPBACK if local_count == process_count else _parse_mpirun_host(job_id)
    coordinator = _format_coordinator(host, job_id)
    return ProcessTopology(rank, process_count, local_rank, local_count, coordinator)


def _parse_mpirun_host(job_id: str) -> str | None:
    """Return HOST of "prterun-HOST-PID@1", "1.0;tcp://HOST,...:1" or "1.0;tcp6://[HOST,...]:1"."""
    if match := re.search(r"tcp6://\[([^],]+)", job_id):
        return f"[{match[1]}]"
    match = re.search(r"tcp://([^,:]+)", job_id) or re.fullmatch(r"\w+-(.+)-\d+@\d+", job_id)
    return match[1] if match else None


def _format_coordinator(host: str | None, job_id: str) -> str | None:
    """Return "host:port" with a port derived from `job_id`, or None if `host` is unknown."""
    if not host:
        return None
    default_port = _PORT_RANGE[zlib.crc32(job_id.encode()) % len(_PORT_RANGE)]
    return f"{host}:{os.environ.get('JAX_COORDINATOR_PORT') or default_port}"
