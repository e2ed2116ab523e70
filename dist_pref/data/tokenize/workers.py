"""Reads rows in helper processes, and gives the results in order."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from dist_pref import private
from dist_pref.data.read.columns import Row
from dist_pref.data.read.sources import Place
from dist_pref.errors import UsageError

_ROWS_IN_A_TASK = 64
# Terminals and launchers send these to the whole process group, and a worker's death would break off the checkpoint.
_SIGNALS_FOR_THE_PARENT = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}

T = TypeVar("T")


def in_workers(
    read: Callable[[Place, Row], T | UsageError], rows: Iterable[tuple[Place, Row]], workers: int, ahead: int
) -> Generator[T, None, None]:
    """With no `workers`, this process reads them. With `ahead`, they keep that many rows ready."""
    loader = DataLoader(
        _Tasks(read),
        batch_size=None,
        sampler=_in_tasks(rows),
        num_workers=workers,
        collate_fn=list,
        worker_init_fn=_live_as_long_as_the_parent,
        prefetch_factor=2 + ahead // (_ROWS_IN_A_TASK * workers) if workers else None,
        generator=torch.Generator(),  # or it would draw from the run's
    )
    # Workers inherit the mask, so they are safe from the moment they start.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS_FOR_THE_PARENT)
    try:
        tasks: Any = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        for result in itertools.chain.from_iterable(tasks):
            if isinstance(result, UsageError):
                raise result
            yield result
    finally:
        if workers:  # a traceback would keep them alive, and Python's exit would wait for them
            private.shut_down_workers(tasks)


# A fault travels as a value, so that it is raised in its turn, after the rows before it.
_Task = list[tuple[Place, Row] | UsageError]


def _in_tasks(rows: Iterable[tuple[Place, Row]]) -> Iterator[_Task]:
    task: _Task = []
    try:
        for row in rows:
            task.append(row)
            if len(task) == _ROWS_IN_A_TASK:
                yield task
                task = []
    except UsageError as error:
        task.append(error)
    yield task


class _Tasks(Dataset):
    def __init__(self, read: Callable[[Place, Row], Any]) -> None:
        self._read = read

    def __getitem__(self, task: Any) -> list[Any]:
        return [entry if isinstance(entry, UsageError) else self._read(*entry) for entry in task]


def _live_as_long_as_the_parent(_: int) -> None:
    for number in _SIGNALS_FOR_THE_PARENT:
        signal.signal(number, signal.SIG_IGN)

    def end_with(parent: Any) -> None:
        parent.join()
        os._exit(1)  # a clean exit would wait for ever to hand over its results, holding the parent's locks

    threading.Thread(target=end_with, args=[multiprocessing.parent_process()], daemon=True).start()
