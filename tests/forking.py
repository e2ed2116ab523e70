"""Runs Python commands in forks of a server that has done its imports, which saves ten seconds a process.

A fork takes the caller's standard streams, folder and environment, and ends as Python would. This file imports only
the standard library, because it also runs as a script: see `act_as_python`.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

FOLDER = "DIST_PREF_FORK_SERVERS"
# Odd and even ranks come from different servers, so that their sets iterate in different orders, as in a real job.
SERVERS = 2
PRELOADED = """
    dist_pref.cli.main dist_pref.training.train tests.distributed.worker tests.parity
    torch.distributed.run torch.distributed.fsdp torch.distributed.checkpoint torch._inductor.compile_fx deepspeed
""".split()  # noqa: SIM905


def start_servers(environment):
    """Starts the servers, unless a parent process has. They end with the process that started them."""
    if FOLDER in os.environ:
        return
    folder = tempfile.TemporaryDirectory(prefix="forks-")
    os.environ[FOLDER] = folder.name
    atexit.register(folder.cleanup)
    python_exec().write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", __file__])} "$@"\n')
    python_exec().chmod(0o755)
    for number in range(SERVERS):
        with socket.create_server(f"{folder.name}/{number}", family=socket.AF_UNIX) as listener:
            code = f"from tests.forking import serve; serve({listener.fileno()})"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "pass_fds": [listener.fileno()]}
            server = subprocess.Popen([sys.executable, "-Puc", code], env=environment, **pipes)
        atexit.register(server.communicate)  # This closes its input, at which it ends.


def python_exec():
    """The program that torchrun must be given as PYTHON_EXEC, so that its ranks are forks."""
    return Path(os.environ[FOLDER], "python")


class Fork:
    """Runs `python ARGS`, where ARGS begin with -m or -c. It has the methods of `subprocess.Popen` that tests use."""

    def __init__(self, args, cwd, env, stdout, stderr):
        self.args, self.returncode = args, None
        self._server = socket.socket(socket.AF_UNIX)
        self._server.connect(f"{os.environ[FOLDER]}/{int(env.get('RANK', 0)) % SERVERS}")
        socket.send_fds(self._server, [b" "], [stdout.fileno(), stderr.fileno()])
        self._server.sendall(json.dumps([args, str(cwd), env]).encode() + b"\n")
        self.pid = self._receive()

    def _receive(self):
        number = self._server.recv(4, socket.MSG_WAITALL)
        assert number, "The fork server has ended."
        return int.from_bytes(number, signed=True)

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._server], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._server:
                self.returncode = self._receive()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def serve(listening_fd):
    """The server's main function. It returns in each fork, once the fork has run its command."""
    signal.signal(signal.SIGCHLD, _reap)
    with socket.socket(fileno=listening_fd) as listener:
        while True:
            if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
                os._exit(0)
            _preload()
            caller, _ = listener.accept()
            if not os.fork():
                break
            caller.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with caller, caller.makefile() as lines:
        _, streams, *_ = socket.recv_fds(caller, 1, 2)
        request = json.loads(lines.readline())
        if pid := os.fork():
            _supervise(pid, caller)
    _run(*request, *streams)


@functools.cache
def _preload():
    gc.disable()
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()  # Otherwise each collection in a fork would walk the libraries, and copy their memory.
    gc.enable()


def _reap(*_):
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _supervise(pid, caller):
    """Sends the caller the fork's ID, and later its exit status. Kills the fork if the caller ends first."""

    def kill_with_caller():
        with suppress(OSError):
            caller.recv(1)
        os.kill(pid, signal.SIGKILL)

    try:
        threading.Thread(target=kill_with_caller).start()
        caller.sendall(pid.to_bytes(4))
        caller.sendall(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]).to_bytes(4, signed=True))
    finally:
        os._exit(0)


def _run(args, cwd, env, stdout, stderr):
    import datasets
    import numpy
    import torch

    for number, stream in enumerate([os.open(os.devnull, os.O_RDONLY), stdout, stderr]):
        os.dup2(stream, number)
        os.close(stream)
    # A shell's background job ignores SIGINT, and one under nohup SIGHUP. A launcher's ranks do not inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    os.chdir(cwd)
    sys.path.insert(0, cwd)
    os.environ.clear()
    os.environ.update(env)
    importlib.reload(datasets.config)  # It reads the cache's folder from the environment.
    # Ranks must not agree on random numbers by accident.
    torch.default_generator.seed()
    numpy.random.seed()
    flag, target, *rest = args
    sys.argv = [flag, *rest]
    if flag == "-m":
        sys.modules.pop(target, None)
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, {"__name__": "__main__"})


def act_as_python(args):
    """Runs the command in a fork, passes signals on to the fork, and ends as the fork did."""
    fork = Fork(args[1:] if args[0] == "-u" else args, os.getcwd(), dict(os.environ), sys.stdout, sys.stderr)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda number, _: os.kill(fork.pid, number))
    if (status := fork.wait()) < 0:
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    act_as_python(sys.argv[1:])
