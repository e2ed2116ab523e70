"""Tokenises rows in worker processes, and yields the results in order."""

import itertools
import math
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from dist_pref import private
from dist_pref.data.read.columns import Row
from dist_pref.data.read.sources import Place
from dist_pref.errors import UsageError

_ROWS_IN_A_TASK, _BYTES_IN_A_TASK = 64, 2**20
# Data that is tokenised sooner than this would gain nothing from workers, which take about as long to start and stop.
_SECONDS_ALONE = 0.5
# One process reads the files, and could not keep more workers busy.
_MOST_WORKERS = 32
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
# Terminals and launchers send these to the whole process group, and a worker's death would break off the checkpoint.
_SIGNALS_FOR_THE_PARENT = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}

T = TypeVar("T")


def read_rows(
    read: Callable[[Place, Row], T | UsageError], rows: Iterator[tuple[Place, Row]], workers: int | None, ahead: int
) -> Generator[T, None, None]:
    """Yields `read` of each row. If `workers` is None, workers start only once the data has proved large enough.

    The workers keep up to `ahead` rows ready while the run trains.
    """
    if workers is None:
        workers, seconds = _spare_cores(while_training=ahead > 0), 0.0
        for row in rows:
            began = time.thread_time()
            result = read(*row)
            seconds += time.thread_time() - began
            yield _raise_if_error(result)
            if workers and seconds > _SECONDS_ALONE:
                break
    if first := next(rows, None):
        yield from _in_workers(read, itertools.chain([first], rows), workers, ahead)


def _spare_cores(*, while_training: bool) -> int:
    """How many workers to start. Only one rank of a node tokenises, but with a stream every rank needs a core."""
    if multiprocessing.current_process().daemon:  # such as a pool's worker, which may start no process
        return 0
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # a container sees all the host's cores, but may get only a share of them
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    if while_training:
        return min(max(cores - int(os.environ.get("LOCAL_WORLD_SIZE") or 1), cores // 2, 1), _MOST_WORKERS)
    return min(cores, _MOST_WORKERS) if cores > 1 else 0


def _raise_if_error(result: T | UsageError) -> T:
    if isinstance(result, UsageError):
        raise result
    return result


def _in_workers(
    read: Callable[[Place, Row], T | UsageError], rows: Iterable[tuple[Place, Row]], workers: int, ahead: int
) -> Generator[T, None, None]:
    loader = DataLoader(
        _Tasks(read),
        batch_size=None,
        sampler=_in_tasks(rows),
        num_workers=workers,
        collate_fn=list,
        worker_init_fn=_start_worker,
        prefetch_factor=2 + ahead // (_ROWS_IN_A_TASK * workers),
        multiprocessing_context="fork",  # with any other method, each worker would import torch and the user's script
        generator=torch.Generator(),  # so that it does not draw from the run's generator
    )
    # Workers inherit the signal mask, so these signals cannot kill them even as they start.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS_FOR_THE_PARENT)
    try:
        tasks: Any = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield from map(_raise_if_error, itertools.chain.from_iterable(tasks))
    finally:
        private.shut_down_workers(tasks)  # a traceback would keep the workers alive, and block Python's exit


# Rows are pickled here so that their size is known. An error is sent as a value, and raised after the rows before it.
_Task = list[bytes | UsageError]


def _in_tasks(rows: Iterable[tuple[Place, Row]]) -> Iterator[_Task]:
    task: _Task = []
    size = 0
    try:
        for pickled in map(pickle.dumps, rows):
            task.append(pickled)
            size += len(pickled)
            if len(task) == _ROWS_IN_A_TASK or size > _BYTES_IN_A_TASK:
                yield task
                task, size = [], 0
    except UsageError as error:
        task.append(error)
    yield task


class _Tasks(Dataset):
    def __init__(self, read: Callable[[Place, Row], Any]) -> None:
        self._read = read

    def __getitem__(self, task: Any) -> list[Any]:
        return [entry if isinstance(entry, UsageError) else self._read(*pickle.loads(entry)) for entry in task]


def _start_worker(_: int) -> None:
    """Makes the worker ignore signals, and exit when its parent does."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the parent's pool of threads has not survived the fork
    for number in _SIGNALS_FOR_THE_PARENT:
        signal.signal(number, signal.SIG_IGN)

    def end_with(parent: Any) -> None:
        parent.join()
        os._exit(1)  # a clean exit would wait for ever to hand over its results, holding the parent's locks

    threading.Thread(target=end_with, args=[multiprocessing.parent_process()], daemon=True).start()
