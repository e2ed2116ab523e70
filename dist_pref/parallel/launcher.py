"""Reads this process's rank, and the number of processes, from the launcher. This module does not import torch.

torchrun sets RANK and WORLD_SIZE. srun and mpirun do not, so without care each of their tasks would train alone.
"""

import os
import re
import sys
from contextlib import suppress
from types import ModuleType

import psutil

from dist_pref.errors import UsageError

ON_ITS_OWN = "For a separate run in each task, set WORLD_SIZE=1."


def launched_processes() -> int:
    dist = _joined()
    return dist.get_world_size() if dist else _launch_variable("WORLD_SIZE", 1)


def launched_rank() -> int:
    dist = _joined()
    return dist.get_rank() if dist else _launch_variable("RANK", 0)


def _joined() -> ModuleType | None:
    """Returns `torch.distributed` if this process is in a process group, and otherwise None."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_initialized() else None


def _launch_variable(name: str, default: int) -> int:
    return int(srun_variables().get(name) or os.environ.get(name) or default)


def srun_variables() -> dict[str, str]:
    """Returns the variables that torchrun would have set, if srun directly started this process as one of several."""
    if _has_rank() or _mpirun_tasks() > 1 or not _is_one_of_sruns_tasks():
        return {}
    counts = [
        int(count)
        for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
        for _ in range(int(repeats or 1))
    ]
    node, local_rank = int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_LOCALID"])
    # Steps that share a node need different ports, below those that the kernel hands out.
    port = 20000 + (int(os.environ["SLURM_JOB_ID"]) + 1009 * int(os.environ["SLURM_STEP_ID"])) % 9000
    first = _first_host(os.environ["SLURM_STEP_NODELIST"]) if len(counts) > 1 else "127.0.0.1"
    return {
        # SLURM_PROCID depends on srun's --distribution, but a node's ranks must be neighbours.
        "RANK": str(sum(counts[:node]) + local_rank),
        "WORLD_SIZE": str(sum(counts)),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(counts[node]),
        "MASTER_ADDR": os.environ.get("MASTER_ADDR") or first,
        "MASTER_PORT": os.environ.get("MASTER_PORT") or str(port),
    }


def refuse_bare_mpirun() -> None:
    if not _has_rank() and (tasks := _mpirun_tasks()) > 1:
        raise UsageError(
            f"mpirun started {tasks} tasks, but does not tell them where to meet. Use launch/torchrun.sh, or give each "
            f"task RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT. {ON_ITS_OWN}"
        )


def _has_rank() -> bool:
    """Whether the environment gives this process a rank. Batch scripts often export WORLD_SIZE alone for all tasks."""
    return {"RANK", "WORLD_SIZE"} <= os.environ.keys() or os.environ.get("WORLD_SIZE") == "1"


def _mpirun_tasks() -> int:
    # srun's PMI plugins set PMI_SIZE too. MPICH's and Intel's mpirun, which may run under srun, add MPI_LOCALNRANKS.
    from_srun = "SLURM_STEP_NUM_TASKS" in os.environ and "MPI_LOCALNRANKS" not in os.environ
    return int(os.environ.get("OMPI_COMM_WORLD_SIZE") or (1 if from_srun else os.environ.get("PMI_SIZE", "1")))


def _is_one_of_sruns_tasks() -> bool:
    # SLURM_NTASKS would not do: a batch script has it too.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) == 1:
        return False
    process = psutil.Process()
    if "SLURM_PTY_PORT" in os.environ and process.terminal() and str(process.pid) != os.environ.get("SLURM_TASK_PID"):
        return False  # the command was typed into `srun --pty bash`, whose other shells have ended
    # A job that is submitted from a step inherits the step's variables. Only slurmstepd's title tells them apart.
    with suppress(psutil.Error):  # some clusters hide root's processes
        return not any(re.match(r"slurmstepd: \[\d+\.batch", " ".join(up.cmdline())) for up in process.parents())
    return True


def _first_host(hosts: str) -> str:
    """Returns the first host of a list such as `gpu[07-09,12],login1`. Containers lack scontrol, which could tell."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
