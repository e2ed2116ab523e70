"""Writes a checkpoint, in the background where host memory allows. `keeper.py` decides when."""

import copy
import json
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from dist_pref.backends.base import Write
from dist_pref.common.hashing import hash_json
from dist_pref.common.host_memory import host_budget
from dist_pref.errors import UsageError
from dist_pref.parallel.world import World
from dist_pref.training.checkpoint.folders import (
    CHECKPOINT_STAGING,
    checkpoint_folder,
    explaining_writes,
    files_in,
    new_folder,
    publish,
    remove,
)
from dist_pref.training.checkpoint.format import ENGINE_FOLDER, FORMAT_VERSION, INDEX_FILE, TOKENIZER_FOLDER
from dist_pref.training.checkpoint.identity import RunIdentity
from dist_pref.training.checkpoint.transfer import Access
from dist_pref.training.output.history import METRICS_FILE
from dist_pref.training.progress import Progress
from dist_pref.training.setup.models import Models

logger = logging.getLogger(__name__)


class CheckpointWriter:
    """Every rank makes the same calls."""

    def __init__(self, models: Models, identity: RunIdentity, checkpoint_bytes: int, held: ExitStack) -> None:
        """When `held` closes, even after an error, it waits for a checkpoint that is still being written."""
        inputs, world = models.inputs, models.policy.backend.world
        self._config, self._reference, self._backend = inputs.config, models.reference, models.policy.backend
        self._identity, self._checkpoint_bytes = identity, checkpoint_bytes
        self._access = Access.to_write(Path(inputs.config.output_dir), world)
        # A copy, because a thread saves it while the run may be using the original.
        self._tokenizer = copy.deepcopy(inputs.preprocessor) if inputs.has_own_tokenizer else None
        # A thread needs its own process group, or its collectives would get mixed up with those of the steps.
        self._background: World | None = None
        if not self._access.nodes_apart:
            self._background = replace(world, own_group=held.enter_context(world.on_hosts()))
        self._pending: Future[None] | None = None
        held.callback(self.wait)

    def save(
        self, progress: Progress, metrics: str, *, in_background: bool, afterwards: Callable[[World], None] | None
    ) -> None:
        """Writes `checkpoint-N`, and then calls `afterwards`. No other checkpoint may be under way.

        If the disk refuses the checkpoint, nothing of it is left, and all ranks raise `UsageError`. In the background,
        this returns once the state is copied to host memory, and `wait` reports a failure.
        """
        world, output_dir, progress = self._backend.world, Path(self._config.output_dir), copy.deepcopy(progress)
        staging = output_dir / world.on_main(lambda: new_folder(output_dir, CHECKPOINT_STAGING).name, no_timeout=True)
        explained = explaining_writes(output_dir)

        def finish(world: World) -> None:
            files = world.on_main(explained(partial(self._add_texts, staging, metrics)), no_timeout=True)
            checksums = replace(self._access, world=world).checksums(staging, files)
            world.on_main(explained(partial(self._publish, staging, checksums, progress)), no_timeout=True)
            if afterwards:
                afterwards(world)

        def finish_in_background(world: World, write: Write) -> None:
            try:
                if world.device.type == "cuda":  # or the new thread would take memory on GPU 0
                    torch.cuda.set_device(world.device)
                world.on_all(explained(partial(write, world.own_group)))
                finish(world)
            finally:
                if world.is_main:
                    remove(staging)

        try:
            if self._reference:
                self._reference.save(staging)
            if in_background and self._background and self._hosts_have_room():
                stage = partial(self._backend.stage_state, staging / ENGINE_FOLDER)
                write = world.on_all(explained(stage), no_timeout=True)
                thread = ThreadPoolExecutor(1, "checkpoint")
                self._pending = thread.submit(finish_in_background, self._background, write)
                thread.shutdown(wait=False)
            else:
                self._access.write(staging, explained(lambda folder: self._backend.save_state(folder / ENGINE_FOLDER)))
                finish(world)
        finally:
            if world.is_main and not self._pending:
                remove(staging)

    def is_busy(self) -> bool:
        """Whether this rank is still writing in the background."""
        return self._pending is not None and not self._pending.done()

    def wait(self) -> bool:
        """Waits for the checkpoint in the background. Returns False if it has failed."""
        pending, self._pending = self._pending, None
        try:
            return not pending or pending.result() is None
        except UsageError as error:
            logger.warning("A checkpoint has failed in the background: %s", error)
            return False

    def _hosts_have_room(self) -> bool:
        """Whether every node can hold a copy of its ranks' state. Free memory may have shrunk since the run began."""
        world = self._backend.world
        on_node = world.gather_objects(world.first_of_node).count(world.first_of_node)
        needed = self._checkpoint_bytes * on_node / self._backend.traits.shards
        return not any(world.gather_objects(needed > host_budget(self._config.host_memory_gib)))

    def _add_texts(self, staging: Path, metrics: str) -> list[str]:
        """Adds the metrics and the tokenizer. Returns the names of all the checkpoint's files."""
        (staging / METRICS_FILE).write_text(metrics)
        if self._tokenizer is not None:
            self._tokenizer.save_pretrained(staging / TOKENIZER_FOLDER)
        return files_in(staging)

    def _publish(self, staging: Path, checksums: dict[str, str], progress: Progress) -> None:
        index = {
            "format_version": FORMAT_VERSION,
            "run": asdict(self._identity),
            "progress": asdict(progress),
            "file_sizes": {name: (staging / name).stat().st_size for name in checksums},
            "checksums": checksums,
        }
        index = json.loads(json.dumps(index, default=str))
        (staging / INDEX_FILE).write_text(json.dumps(index | {"checksum": hash_json(index)}, indent=2))
        publish(staging, folder := checkpoint_folder(staging.parent, progress.step))
        logger.info("Wrote %s.", folder)
