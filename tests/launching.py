"""Starts the processes that tests need: commands, torchrun, and ranks that take one job after another."""

import gc
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from tests import forking

ROOT = Path(__file__).parent.parent
BACKENDS = ["ddp", "fsdp", "fsdp2", "zero1", "zero2", "zero3"]
SHARDED = ["fsdp", "fsdp2", "zero3"]
HAS_GPU = torch.cuda.is_available()
# Importing the libraries initialises CUDA, which a fork then cannot use. So with a GPU every process starts afresh.
CAN_FORK = sys.platform == "linux" and not HAS_GPU
_reservations = []


def collect_less_often():
    """At Python's default, the garbage collector takes a tenth of the tests' time."""
    gc.set_threshold(50_000)


@contextmanager
def freezing_new_imports():
    """Afterwards, hides any libraries that were imported from the garbage collector, which is slow to walk them."""
    before = len(sys.modules)
    yield
    if len(sys.modules) > before + 20 and not HAS_GPU:  # A hidden model would keep its GPU memory.
        gc.collect()
        gc.freeze()


def free_port():
    """Reserved until the tests end: the kernel gives it to nobody else, but a store that names it may listen on it."""
    _reservations.append(held := socket.socket())
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("", 0))
    return held.getsockname()[1]


def _environment(changes):
    paths = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    # Without LOCAL_SIZE, DeepSpeed on the CPU starts a process to count NUMA nodes at every reduction.
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "LOCAL_SIZE": "1"}
    return {name: str(value) for name, value in (os.environ | paths | settings | changes).items()}


def start(command, cwd=ROOT, starter=subprocess.Popen, **environment):
    """Starts a command as a user would. Prefer `fork` for Python, unless the test is about how a process starts."""
    # The output goes to files. A pipe that nobody reads fills up, and its rank then holds up all the others.
    logs = {name: tempfile.TemporaryFile("a+") for name in ("stdout", "stderr")}  # noqa: SIM115
    process = starter(list(map(str, command)), cwd=cwd, env=_environment(environment), **logs)
    process.logs = logs.values()
    return process


def forked_ranks():
    """Returns the environment variables under which torchrun's ranks are forks that have done their imports."""
    if not CAN_FORK:
        return {}
    forking.start_servers(_environment({}))
    return {"PYTHON_EXEC": str(forking.python_exec())}


def fork(args, cwd=ROOT, **environment):
    """Starts `python ARGS` in a process that has done its imports. ARGS begin with -m or -c."""
    if not CAN_FORK:
        return start([sys.executable, *args], cwd, **environment)
    return start(args, cwd, forking.Fork, **forked_ranks(), **environment)


def written(log):
    with log:
        log.seek(0)
        return log.read()


def kill(process):
    with suppress(psutil.NoSuchProcess):
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    return process


def finish(process, timeout=600):
    """A hang is a failure."""
    try:
        process.wait(timeout)
    except subprocess.TimeoutExpired:
        kill(process)
        pytest.fail(f"No end after {timeout} s:\n{[*map(written, process.logs)][1][-3000:]}")
    return subprocess.CompletedProcess(process.args, process.returncode, *map(written, process.logs))


def start_torchrun(ranks, *words):
    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return fork(["-m", "torch.distributed.run", "--nproc-per-node", ranks, *rendezvous, *words])


def start_on_nodes(folders, ranks, *words):
    """A torchrun in each working folder, with a cache of its own."""
    job = ["--nnodes", len(folders), "--master-addr", "127.0.0.1", "--master-port", free_port()]
    torchrun = ["-m", "torch.distributed.run", *job, "--nproc-per-node", ranks // len(folders)]
    return [
        fork([*torchrun, "--node-rank", node, *words], folder, HF_DATASETS_CACHE=folder / "cache")
        for node, folder in enumerate(folders)
    ]


class Ranks(AbstractContextManager):
    """Processes under torchrun that take one job after another. They start on first use, and again after a crash."""

    def __init__(self, size=2, nodes=()):
        self._size, self._nodes, self._launchers = size, nodes, []

    def run(self, function, **arguments):
        """Each rank's result of a function of `tests.distributed.worker`, or of `module:function`.

        A result has the rank's `log`, and an `error` if it met a `UsageError`. Any other exception fails the test.
        """
        if not self._launchers:
            self._start()
        job = self._folder / str(next(self._numbers))
        job.with_suffix(".partial").write_text(json.dumps([function, arguments]))
        job.with_suffix(".partial").rename(job.with_suffix(".job"))
        files, deadline = [job.with_suffix(f".{rank}") for rank in range(self._size)], time.monotonic() + 300
        while not all(file.exists() for file in files):
            if time.monotonic() > deadline or any(launcher.poll() is not None for launcher in self._launchers):
                log = "".join(finish(kill(launcher)).stderr for launcher in self._launchers)
                self._launchers = []
                pytest.fail(f"{function} crashed or hung:\n{log.partition('nanobind: leaked')[0][-16000:]}")
            time.sleep(0.02)
        return [json.loads(file.read_text()) for file in files]

    def _start(self):
        self._scratch = tempfile.TemporaryDirectory()
        self._folder, self._numbers = Path(self._scratch.name), itertools.count()
        # By default, each idle torchrun would look at its ranks ten times a second.
        words = self._size, "--monitor-interval", 0.5, "-m", "tests.distributed.worker", self._folder
        self._launchers = start_on_nodes(self._nodes, *words) if self._nodes else [start_torchrun(*words)]

    def __exit__(self, *_):
        launchers, self._launchers = self._launchers, []
        if launchers:
            (self._folder / "end").touch()
            for launch in list(map(finish, launchers)):
                assert launch.returncode == 0, launch.stderr[-4000:]
            self._scratch.cleanup()


class Results(dict):
    """Of `jobs`, {name: (function, its arguments)}. Each runs when first asked for, after any that it resumes."""

    def __init__(self, ranks, jobs):
        self._ranks, self._jobs = ranks, jobs

    def __missing__(self, name):
        function, arguments = self._jobs[name]
        resumed = str(Path(str(arguments.get("resume_from_checkpoint"))).parent)
        for other, (_, keys) in self._jobs.items():
            if keys.get("output_dir") == resumed and other != name:
                self[other]
        self[name] = self._ranks.run(function, **arguments)
        return self[name]


def run_jobs(jobs, size=2, nodes=()):
    """The results of all `jobs`, in order."""
    with Ranks(size, nodes) as ranks:
        return {name: ranks.run(function, **arguments) for name, (function, arguments) in jobs.items()}
