"""What a process makes of its surroundings before it joins: srun's and mpirun's variables, and the GPU driver."""

import os
from unittest import mock

import pytest
import torch

from dist_pref import UsageError
from dist_pref.backends import choice
from dist_pref.backends.choice import start_backend
from dist_pref.backends.options import EngineOptions
from dist_pref.parallel.launcher import launched_processes, launched_rank, srun_variables

# As Slurm 22.05 sets them.
BATCH = {"SLURM_JOB_ID": "41", "SLURM_NTASKS": "11", "SLURM_PROCID": "0", "SLURM_NODEID": "0", "SLURM_LOCALID": "0"}
STEP = BATCH | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "11",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_STEP_NODELIST": "gpu[07-08,12]",
    "SLURM_PROCID": "5",
    "SLURM_NODEID": "2",
    "SLURM_LOCALID": "1",
}


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ):
        for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES"):
            os.environ.pop(name, None)
        yield os.environ


def started(**keys):
    world = start_backend(EngineOptions(**keys), int).world
    return world.size, world.device.type


@pytest.mark.parametrize(
    "variables, place",
    [
        (STEP, (9, 11)),
        (STEP | {"PMI_SIZE": "11"}, (9, 11)),
        (STEP | {"WORLD_SIZE": "11"}, (9, 11)),
        (STEP | {"WORLD_SIZE": "88", "RANK": "70"}, (70, 88)),
        (STEP | {"WORLD_SIZE": "1"}, (0, 1)),
        (STEP | {"SLURM_STEP_NUM_TASKS": "1"}, (0, 1)),
        (BATCH, (0, 1)),
    ],
    ids=["bare", "with PMI", "size exported", "torchrun between", "each on its own", "one task", "batch script"],
)
def test_a_tasks_rank_and_the_size_of_its_job(environment, variables, place):
    environment.update(variables)
    assert (launched_rank(), launched_processes()) == place


@pytest.mark.parametrize(
    "nodes, first", [("gpu[07-08,12]", "gpu07"), ("a,b[1-2]", "a"), ("r[2,4]-n[001-002].ib,z", "r2-n001.ib")]
)
def test_tasks_meet_on_the_steps_first_node(environment, nodes, first):
    environment.update(STEP, SLURM_STEP_NODELIST=nodes)
    assert srun_variables()["MASTER_ADDR"] == first


def test_each_step_has_its_own_port_unless_the_user_names_one(environment):
    ports = set()
    for job, step in [("41", "0"), ("41", "1"), ("42", "0")]:
        environment.update(STEP, SLURM_JOB_ID=job, SLURM_STEP_ID=step)
        ports.add(srun_variables()["MASTER_PORT"])
    assert len(ports) == 3
    environment.update(MASTER_ADDR="head", MASTER_PORT="1234")
    assert srun_variables().items() >= {"MASTER_ADDR": "head", "MASTER_PORT": "1234"}.items()


def test_tasks_that_see_one_gpu_each_are_refused(environment, monkeypatch):
    environment.update(STEP, SLURM_LOCALID="0", MASTER_ADDR="127.0.0.1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(UsageError, match=r"3 tasks on this node, but each sees 1 .* --gpus-per-node"):
        started()


@pytest.mark.parametrize(
    "variables",
    [
        {"OMPI_COMM_WORLD_SIZE": "4"},
        {"PMI_SIZE": "4"},
        STEP | {"OMPI_COMM_WORLD_SIZE": "4"},
        STEP | {"PMI_SIZE": "4", "MPI_LOCALNRANKS": "2"},
    ],
    ids=["Open MPI", "MPICH", "Open MPI in Slurm", "MPICH in Slurm"],
)
def test_mpiruns_bare_tasks_are_refused(environment, variables):
    environment.update(variables, MASTER_ADDR="127.0.0.1")
    with pytest.raises(UsageError, match=r"mpirun started 4 tasks.*launch/torchrun\.sh"):
        started(use_cpu=True)
    environment.update(WORLD_SIZE="1")
    assert started(use_cpu=True) == (1, "cpu")


TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020)."
MISMATCH = "Unexpected error from cudaGetDeviceCount(). Error 803: system has unsupported display driver"


@pytest.mark.parametrize(
    "reason, counted, has_gpu, visible, is_refused",
    [
        (TOO_OLD, 8, True, None, True),
        (MISMATCH, 0, True, None, True),
        (TOO_OLD, 0, True, "MIG-1", True),
        (TOO_OLD, 0, True, "", False),
        (TOO_OLD, 0, True, "-1", False),
        (TOO_OLD, 0, False, None, False),
        ("No CUDA GPUs are available", 0, True, None, False),
        ("Found no NVIDIA driver on your system.", 0, False, None, False),
    ],
)
def test_a_gpu_that_torch_cannot_use(environment, monkeypatch, reason, counted, has_gpu, visible, is_refused):
    """torch's CUDA build is simulated: NVML counts the GPUs, and the runtime says why it cannot start."""
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: counted)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError(reason)))
    monkeypatch.setattr(choice, "glob", lambda pattern: ["/dev/nvidia0"] * has_gpu)
    if visible is not None:
        environment["CUDA_VISIBLE_DEVICES"] = visible
    assert started(use_cpu=True) == (1, "cpu")
    if is_refused:
        with pytest.raises(UsageError, match="set use_cpu: true") as caught:
            started()
        assert reason in str(caught.value)
    else:
        assert started() == (1, "cpu")
