"""Starts real multi-process runs. Starting is slow, so one launch takes many jobs."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
BACKENDS = ["ddp", "fsdp", "fsdp2", "zero1", "zero2", "zero3"]
SHARDED = ["fsdp", "fsdp2", "zero3"]
_reservations = []


def free_port():
    """Reserved until the tests end: the kernel gives it to nobody else, but a store that names it may listen on it."""
    _reservations.append(held := socket.socket())
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("", 0))
    return held.getsockname()[1]


def start(command, cwd=ROOT, **environment):
    paths = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    # Without LOCAL_SIZE, DeepSpeed on the CPU starts a process to count NUMA nodes at every reduction.
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "LOCAL_SIZE": "1"}
    environment = os.environ | paths | settings | environment
    # Not pipes: one that nobody is reading fills up, and its rank then holds up all the others.
    logs = {name: tempfile.TemporaryFile("a+") for name in ("stdout", "stderr")}  # noqa: SIM115
    process = subprocess.Popen(
        list(map(str, command)), cwd=cwd, env={k: str(v) for k, v in environment.items()}, **logs
    )
    process.logs = logs.values()
    return process


def written(log):
    with log:
        log.seek(0)
        return log.read()


def finish(process, timeout=600):
    """A hang is a failure."""
    try:
        process.wait(timeout)
    except subprocess.TimeoutExpired:
        for child in [*psutil.Process(process.pid).children(recursive=True), process]:
            child.kill()
        pytest.fail(f"No end after {timeout} s:\n{[*map(written, process.logs)][1][-3000:]}")
    return subprocess.CompletedProcess(process.args, process.returncode, *map(written, process.logs))


def torchrun(ranks, *words):
    rendezvous = ["--standalone", "--local-addr", "127.0.0.1"]
    return finish(
        start([sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *rendezvous, *words])
    )


def on_nodes(folders, ranks, *words):
    """A torchrun in each working folder, with a cache of its own."""
    job = ["--nnodes", len(folders), "--master-addr", "127.0.0.1", "--master-port", free_port()]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *job, "--nproc-per-node", ranks // len(folders)]
    nodes = [
        start([*torchrun, "--node-rank", node, *words], folder, HF_DATASETS_CACHE=folder / "cache")
        for node, folder in enumerate(folders)
    ]
    return list(map(finish, nodes))


def run_jobs(folder, jobs, ranks=2, nodes=()):
    """Run `jobs`, {name: (function in tests.worker, its arguments)}, in order. Returns each rank's results."""
    folder.mkdir(exist_ok=True)
    (folder / "jobs.json").write_text(json.dumps(jobs))
    words = "-m", "tests.worker", folder
    for launch in on_nodes(nodes, ranks, *words) if nodes else [torchrun(ranks, *words)]:
        assert launch.returncode == 0, (
            "\n".join(line for line in launch.stderr.splitlines() if "[rank" in line)[:8000] or launch.stderr[-4000:]
        )
    results = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [result[name] for result in results] for name in jobs}
