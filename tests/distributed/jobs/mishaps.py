"""One of two ranks whose runs meet a signal, a slow disk and a full one. Started by test_failures."""

import errno
import json
import logging
import os
import signal
import sys
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch.distributed as dist

import dist_pref
from dist_pref.backends.torch_engine import TorchEngine
from dist_pref.training.checkpoint import format as checkpoints
from dist_pref.training.checkpoint import transfer, writer
from dist_pref.training.checkpoint.identity import RunIdentity
from dist_pref.training.output.model import TrainedModel
from tests import faults

RANK, TIMEOUT = int(os.environ["RANK"]), 3


def signalled(train):
    with faults.in_evaluation(2, lambda: RANK and signal.raise_signal(signal.SIGHUP)) as seen:
        return [train(), len(seen)]


def full_disk_on_rank_1(train):
    real = TorchEngine.save_state

    def save_state(*args):
        real(*args)
        if RANK:
            raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch.object(TorchEngine, "save_state", save_state):
        return train()


def slow_disk_on_rank_0(train):
    """The timeout is short only once the models have loaded, which a busy machine may take long over."""

    def followed_by(owner, name, action):
        real, actions = getattr(owner, name), [action]

        def call(*args):
            result = real(*args)
            if actions:
                actions.pop()()
            return result

        return mock.patch.object(owner, name, call)

    def stall():
        time.sleep(0 if RANK else TIMEOUT + 1)

    with ExitStack() as stack:
        shorten = lambda: dist.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT))  # noqa: E731
        stack.enter_context(followed_by(checkpoints.Checkpoint, "verify", lambda: stack.enter_context(checksum)))
        stack.enter_context(followed_by(RunIdentity, "check_models", lambda: (dist.barrier(), shorten())))
        checksum = followed_by(transfer, "hash_file", stall)
        for owner, name in [(TorchEngine, "load_state"), (writer, "publish"), (TrainedModel, "write")]:
            stack.enter_context(followed_by(owner, name, stall))
        return train()


def main(folder):
    keys, results = json.loads((folder / "keys.json").read_text()), {}

    def train(**changes):
        try:
            return dist_pref.train(dist_pref.Config(**keys | changes))["step"]
        except SystemExit as stop:
            return stop.code
        except dist_pref.UsageError as error:
            return str(error)

    logging.disable()
    with faults.without_curves():
        train(output_dir=str(folder / "unbroken"))
        results["full"] = full_disk_on_rank_1(lambda: train(output_dir=str(folder / "full")))
        results["signalled"] = signalled(train)
        results["resumed"] = slow_disk_on_rank_0(train)
    (folder / f"rank{RANK}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
