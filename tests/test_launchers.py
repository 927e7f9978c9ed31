"""`join_hosts` under the environment variables that Slurm, Open MPI and Cloud TPU document.

JAX's initialization, name resolution and sockets are mocked.
"""

import errno
import os
import socket
from types import SimpleNamespace
from unittest.mock import MagicMock

import jax
import pytest

import jetjax

FOUR_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
HOST_ADDRESSES = {"node007": "192.0.2.7", "node008": "192.0.2.8", "debian": "127.0.1.1"}
LOCAL_ADDRESSES = {"127.0.0.1", "127.0.1.1", "192.0.2.7", "2001:db8::7"}  # this host is node007


def make_srun_environment(rank, local_rank, task_count, tasks_per_node, node=0, **overrides):
    values = {"PROCID": rank, "LOCALID": local_rank, "STEP_NUM_TASKS": task_count, "NODEID": node}
    values |= {"STEP_TASKS_PER_NODE": tasks_per_node, "STEP_NODELIST": "node[007-009]"}
    values |= {"JOB_ID": 4242, "STEP_ID": 0} | overrides
    return FOUR_GPUS | {f"SLURM_{name}": x for name, x in values.items()}


def make_mpirun_environment(rank, size, local_rank, local_size):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
    return FOUR_GPUS | {f"OMPI_COMM_WORLD_{name}": x for name, x in values.items()}


def resolve_host(host, port, **_):
    if host == "unknown":
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (HOST_ADDRESSES.get(host, host), port))]


def bind_socket(address):
    if address[0] not in LOCAL_ADDRESSES:
        raise OSError(errno.EADDRNOTAVAIL, os.strerror(errno.EADDRNOTAVAIL))


@pytest.fixture
def join_hosts(monkeypatch):
    """Call `join_hosts` in an environment, and return JAX's arguments, or None if it gets none."""

    def call_join_hosts(environment, *arguments):
        calls = []
        config = {}

        def record_call(coordinator, process_count, rank, gpu_ids, coordinator_bind_address):
            calls.append(
                SimpleNamespace(
                    coordinator=coordinator,
                    process_count=process_count,
                    rank=rank,
                    gpu_ids=gpu_ids,
                    bind_address=coordinator_bind_address,
                )
            )

        socket_type = MagicMock()
        socket_type().__enter__().bind = bind_socket
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {name: str(x) for name, x in environment.items()})
            patch.setattr(socket, "getaddrinfo", resolve_host)
            patch.setattr(socket, "socket", socket_type)
            patch.setattr(jax.distributed, "initialize", record_call)
            patch.setattr(jax.config, "update", config.__setitem__)
            jetjax.join_hosts(*arguments)
        assert config == ({"jax_enable_preemption_service": False} if calls else {})
        return calls[0] if calls else None

    jetjax.join_hosts  # noqa: B018  # import it before anything is patched
    return call_join_hosts


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (make_srun_environment(1, 0, 2, "1(x2)", node=1), []),  # all four
        (make_srun_environment(7, 3, 8, "4(x2)", node=1), [3]),
        (make_srun_environment(3, 1, 5, "2(x2),1", node=1), [2, 3]),
        (make_srun_environment(4, 0, 5, "2(x2),1", node=2), []),
        (
            make_srun_environment(7, 3, 8, "4(x2)", node=1, GPUS_PER_TASK=1)
            | {"CUDA_VISIBLE_DEVICES": "0"},
            [],
        ),
        (make_srun_environment(1, 1, 2, "2") | {"JAX_LOCAL_DEVICE_IDS": "3"}, None),
        (make_mpirun_environment(1, 2, 1, 2), [2, 3]),
    ],
)
def test_gpus_are_divided_among_local_processes(join_hosts, environment, expected):
    assert join_hosts(environment).gpu_ids == expected


def test_uneven_gpu_division_is_rejected(join_hosts):
    with pytest.raises(jetjax.InputError, match="3 processes on a host cannot share its 4 GPUs"):
        join_hosts(make_srun_environment(0, 0, 3, "3"))


@pytest.mark.parametrize(
    "node_list", ["node007,node008", "node[007-008]", "node[007,012-014],gpu[1-2]", "node0[07-08]"]
)
def test_multi_node_slurm_job_binds_only_the_coordinator_address(join_hosts, node_list):
    primary, secondary = (
        join_hosts(make_srun_environment(rank, 0, 2, "1(x2)", node=rank, STEP_NODELIST=node_list))
        for rank in (0, 1)
    )
    assert primary.bind_address == primary.coordinator == secondary.coordinator
    assert primary.bind_address.startswith("node007:")


@pytest.mark.parametrize(
    ("name", "job_id", "expected_host"),
    [
        ("PMIX_NAMESPACE", "prterun-node007-5120@1", "node007"),
        ("OMPI_MCA_orte_hnp_uri", "1531576320.0;tcp://192.0.2.7,192.0.2.99:34911", "192.0.2.7"),
        ("OMPI_MCA_orte_hnp_uri", "1314521088.0;tcp6://[2001:db8::7,::2]:43370", "[2001:db8::7]"),
    ],
)
def test_mpirun_binds_only_its_own_host_even_within_slurm(join_hosts, name, job_id, expected_host):
    environment = make_srun_environment(0, 0, 1, "1") | {name: job_id}
    primary, secondary = (
        join_hosts(environment | make_mpirun_environment(rank, 2, 0, 1)) for rank in (0, 1)
    )
    assert primary.bind_address == primary.coordinator == secondary.coordinator
    assert primary.bind_address.rpartition(":")[0] == expected_host
    assert (secondary.process_count, secondary.rank) == (2, 1)


def test_mpirun_on_another_host_than_rank_0_needs_a_coordinator(join_hosts):
    environment = make_mpirun_environment(0, 2, 0, 1)
    for job in ({"PMIX_NAMESPACE": "prterun-node008-5120@1"}, {}):
        with pytest.raises(jetjax.InputError, match="give `coordinator`"):
            join_hosts(environment | job)


def test_single_host_job_binds_only_loopback(join_hosts):
    primary, secondary = (join_hosts(make_mpirun_environment(rank, 2, rank, 2)) for rank in (0, 1))
    assert primary.bind_address == primary.coordinator == secondary.coordinator
    assert primary.bind_address.startswith("127.0.0.1:")


@pytest.mark.parametrize(
    ("host", "cause"),
    [("debian", "resolves to loopback"), ("node008", "is not an"), ("unknown", "is not an")],
)
def test_unbindable_coordinator_raises_unless_a_bind_address_is_set(join_hosts, host, cause):
    with pytest.raises(jetjax.InputError, match=f"'{host}' {cause}.*JAX_COORDINATOR_BIND_ADDRESS"):
        join_hosts({}, f"{host}:1234", 2, 0)
    environment = {"JAX_COORDINATOR_BIND_ADDRESS": "192.0.2.7:1234"}
    assert join_hosts(environment, f"{host}:1234", 2, 0).bind_address == "192.0.2.7:1234"


def test_tpu_pod_uses_jax_detection(join_hosts):
    call = join_hosts({"TPU_ML_PLATFORM": "JAX", "TPU_WORKER_HOSTNAMES": "t-0,t-1"})
    assert (call.coordinator, call.process_count, call.rank) == (None, None, None)


def test_single_process_does_not_initialize(join_hosts):
    single_tpu = {"TPU_ML_PLATFORM": "JAX", "TPU_WORKER_HOSTNAMES": "localhost"}
    for environment in ({}, single_tpu, make_srun_environment(0, 0, 1, "1")):
        assert join_hosts(environment) is None
