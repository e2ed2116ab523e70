"""Lets a run end its step and save when it is asked to stop, and stops it at once on a second Ctrl-C."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed as dist

from dist_pref.parallel.world import World

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# One Ctrl-C may come twice within this time: from the terminal, and from a launcher that passes it on.
_ECHO_SECONDS = 1.0


class Stopped(BaseException):
    """Raised on all ranks at the same point, after any of them has had a signal."""

    def __init__(self, number: int) -> None:
        self.cause = signal.Signals(number)


@contextmanager
def deferring_signals(world: World) -> Iterator[Callable[[], int]]:
    """Yields a function that returns the signal that this rank has received, or 0.

    On leaving, `Stopped` becomes what the signal would have caused: `KeyboardInterrupt`, or the shell's exit status.
    """
    listener = _Listener(is_alone=world.size == 1)
    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # only the main thread may handle signals
                listener.install(stack)
            yield lambda: listener.received
    except Stopped as stopped:
        raise (KeyboardInterrupt() if stopped.cause == signal.SIGINT else SystemExit(128 + stopped.cause)) from None


class _Listener:
    """Python runs no handler while the main thread is inside torch, so a thread of ours watches for a second Ctrl-C."""

    def __init__(self, *, is_alone: bool) -> None:
        self.received = 0
        self._is_alone, self._interrupts = is_alone, False

    def install(self, stack: ExitStack) -> None:
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # nohup, for one, ignores SIGHUP
                stack.callback(signal.signal, number, signal.signal(number, self._handle) or signal.SIG_DFL)
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        stack.callback(os.close, write_end)
        threading.Thread(target=self._watch, args=[read_end], daemon=True).start()
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(write_end))

    def _handle(self, number: int, _: object) -> None:
        self.received = self.received or number
        if self._interrupts:
            self._interrupts = False
            raise KeyboardInterrupt

    def _watch(self, read_end: int) -> None:
        # torchrun passes on the first Ctrl-C as SIGINT, and the second as SIGTERM.
        repeats = (signal.SIGINT, signal.SIGTERM) if dist.is_torchelastic_launched() else (signal.SIGINT,)
        with open(read_end, "rb", buffering=0) as pipe:
            numbers = (byte[0] for byte in iter(lambda: pipe.read(1), b""))
            if signal.SIGINT not in numbers:
                return
            first = time.monotonic()
            logger.warning("Stopping after this step. Press Ctrl-C again to stop at once, without saving.")
            if any(number in repeats and time.monotonic() - first > _ECHO_SECONDS for number in numbers):
                self._stop_at_once()
            for _ in numbers:  # a signal written to a closed pipe would print an error
                pass

    def _stop_at_once(self) -> None:
        if not self._is_alone:  # the main thread may be inside a collective, which nothing interrupts
            os._exit(128 + signal.SIGINT)
        self._interrupts = True
        os.kill(os.getpid(), signal.SIGINT)
