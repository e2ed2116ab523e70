"""A fixed reference scores each example once: its log-probs are kept for later epochs and evaluations."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from dist_pref.common.host import to_device
from dist_pref.data.batch.device_batch import RankBatch
from dist_pref.data.batch.plan import MicroBatch
from dist_pref.data.dataset import ExampleDataset
from dist_pref.errors import UsageError
from dist_pref.parallel.world import World
from dist_pref.training.checkpoint.folders import explaining_writes
from dist_pref.training.reference.stored import cells, most_answers, row_names, select_rows

_LOGPS, _KNOWN, _ROWS = "{}.logps", "{}.known", "{}.rows"


class RememberedScores:
    """By a dataset's digest. Every rank makes the same calls."""

    def __init__(
        self, datasets: Sequence[ExampleDataset], complete: dict[str, Tensor], world: World, ld_alpha: float | None
    ) -> None:
        """A dataset's [answers, examples] log-probs go to `complete`, in host memory, once it has them all."""
        self._complete, self._world, self._ld_alpha = complete, world, ld_alpha
        self._answers = {data.digest: most_answers(data) for data in datasets}
        self._known = {data.digest: np.zeros(len(data), bool) for data in datasets}
        # On the device, so that no step waits for them. A rank has zeros for the examples that others have scored.
        self._partial: dict[str, Tensor] = {}

    @property
    def has_all(self) -> bool:
        return self._known.keys() <= self._complete.keys()

    def add(self, data: ExampleDataset, micro_batch: MicroBatch, batch: RankBatch, own_logps: Tensor) -> None:
        digest = data.digest
        world, known, everyones = self._world, self._known[digest], np.concatenate(micro_batch)
        if digest not in self._partial:
            self._partial[digest] = own_logps.new_zeros(
                len(row_names(self._answers[digest], self._ld_alpha)), len(known)
            )
        logps = self._partial[digest]
        if known[everyones].any():  # scored before, perhaps by another rank
            logps.index_fill_(1, to_device(everyones, world.device), 0)
        logps[tuple(to_device(np.stack(cells(data, batch, self._ld_alpha)), world.device))] = own_logps
        known[everyones] = True
        if known.all():
            self._complete[digest] = world.sum(self._partial.pop(digest)).cpu()

    def save(self, file: Path) -> None:
        logps = self._complete | {digest: self._world.sum(own.clone()).cpu() for digest, own in self._partial.items()}
        tensors = {_LOGPS.format(digest): values for digest, values in logps.items()}
        tensors |= {_KNOWN.format(digest): torch.from_numpy(self._known[digest]) for digest in logps}
        names = {_ROWS.format(digest): json.dumps(row_names(self._answers[digest], self._ld_alpha)) for digest in logps}

        def write() -> None:
            with explaining_writes(file.parent.parent):
                save_file(tensors, file, names)

        self._world.on_main(write, no_timeout=True)

    def load(self, file: Path) -> None:
        """The scores of data that has changed since are left out."""

        def read() -> tuple[dict[str, Tensor], dict[str, str]]:
            try:
                with safe_open(file, "pt") as stored:
                    return load_file(file), stored.metadata() or {}
            except (OSError, SafetensorError) as error:
                raise UsageError(f"Cannot read {file}: {error}") from error

        world = self._world
        tensors, names = world.on_main(read, no_timeout=True)
        for digest, answers in self._answers.items():
            if (logps := tensors.get(_LOGPS.format(digest))) is not None:
                logps = select_rows(logps, names.get(_ROWS.format(digest)), answers, self._ld_alpha)
            if logps is None:
                continue
            self._known[digest] = known = tensors[_KNOWN.format(digest)].numpy().copy()
            if known.all():
                self._complete[digest] = logps
            else:
                self._partial[digest] = (torch.zeros_like(logps) if world.data_rank else logps).to(world.device)
