"""Ends every process of a job when one fails, and shows the failed process's message on all.

A launcher stops only its own node's processes, and a rank that waits in an NCCL collective notices nothing until its
timeout. So a failing rank leaves its message in the job's store, which a thread of each rank watches.
"""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import get_error_handler

from dist_pref import private
from dist_pref.common.log import printable
from dist_pref.errors import UsageError
from dist_pref.parallel.launcher import launched_rank

_KEY = "dist_pref/first_error"
_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
_SECONDS_BETWEEN_LOOKS = 0.5
# The time that a rank which has hit the same error gets to close its files and report the error itself.
_SECONDS_OF_GRACE = 3


@contextmanager
def aborting_all_on_error() -> Iterator[None]:
    """On an error, ends the process without waiting for the other ranks. Only the command line may use this."""
    watch = _Watch()
    watch.start()
    try:
        yield
    except KeyboardInterrupt:  # other ranks may be inside a collective, which a clean exit would wait for
        os._exit(128 + signal.SIGINT)
    except Exception as error:
        watch.stop()
        is_usage = isinstance(error, UsageError)
        said = str(error) if is_usage else "".join(traceback.format_exception_only(error)).strip()
        own = f"On rank {launched_rank()}: {said}"
        first = watch.heard or _post(own)
        if first == own and not is_usage:  # a later rank's traceback only shows a broken connection
            print(printable("".join(traceback.format_exception(error))), end="", file=sys.stderr)
        _exit(said if is_usage else first, 2 if is_usage else 1, linger=first == own)
    finally:
        watch.stop()


class _Watch(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.heard, self._stopped = "", threading.Event()

    def stop(self) -> None:
        self._stopped.set()
        self.join(_SECONDS_OF_GRACE)

    def run(self) -> None:
        store = None
        with suppress(dist.DistError):  # the store disappears when the process that serves it ends
            while not self.heard and not self._stopped.wait(_SECONDS_BETWEEN_LOOKS):
                if store is None and dist.is_initialized():
                    store = private.default_store().clone()  # its own connection, which the main thread cannot block
                if store is not None and store.check([_KEY]):
                    self.heard = store.get(_KEY).decode()
        if self.heard and not self._stopped.wait(_SECONDS_OF_GRACE):
            _exit(self.heard, 1, linger=False)


def _post(message: str) -> str:
    """Posts the message unless a rank has already posted one. Returns the message that was first."""
    if dist.is_initialized():
        with suppress(dist.DistError):
            return private.default_store().compare_set(_KEY, "", message).decode()
    return message


def _exit(message: str, status: int, *, linger: bool) -> NoReturn:
    message = printable(message)
    try:
        print(f"dist-pref: error: {message}", file=sys.stderr, flush=True)
        if file := os.environ.get(_ERROR_FILE):  # torchrun ends its log with it
            # torchrun crashes on a half-written file, and then restarts nothing.
            os.environ[_ERROR_FILE] = partial = f"{file}.partial"
            get_error_handler().record_exception(RuntimeError(message))
            os.replace(partial, file)
        if linger:  # this process may serve the store, from which the other ranks have yet to read the message
            time.sleep(2 * _SECONDS_BETWEEN_LOOKS)
    finally:
        os._exit(status)
