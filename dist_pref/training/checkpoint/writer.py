"""Writes checkpoints, in the background where host memory allows, and deletes old ones."""

import copy
import json
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from dist_pref.backends.base import Backend, Write
from dist_pref.common.hashing import hash_json
from dist_pref.common.host_memory import host_budget
from dist_pref.errors import UsageError
from dist_pref.parallel.world import World
from dist_pref.training.checkpoint.folders import (
    CHECKPOINT_STAGING,
    discard_if_possible,
    explaining_writes,
    files_in,
    list_checkpoints,
    new_folder,
    publish,
    remove,
)
from dist_pref.training.checkpoint.format import (
    ENGINE_FOLDER,
    FORMAT_VERSION,
    INDEX_FILE,
    REFERENCE_FILE,
    SCORES_FILE,
    TOKENIZER_FOLDER,
)
from dist_pref.training.checkpoint.identity import RunIdentity
from dist_pref.training.checkpoint.transfer import Access
from dist_pref.training.config import Config
from dist_pref.training.output.best import best_checkpoint
from dist_pref.training.output.reporting import METRICS_FILE, Reporter
from dist_pref.training.progress import Progress
from dist_pref.training.setup.models import Models

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class CheckpointWriter:
    """Every rank makes the same calls. Each first waits for a checkpoint that is being written in the background."""

    config: Config
    identity: RunIdentity
    models: Models
    backend: Backend
    access: Access
    reporter: Reporter
    tokenizer: Any  # or a processor, if it or its template is not the model's own
    checkpoint_bytes: int
    background: World | None  # in it, a thread may finish a checkpoint
    _pending: Future[None] | None = None

    def save(self, progress: Progress, *, keeps_to_limit: bool, may_return_early: bool = False) -> None:
        """If the disk refuses it, all ranks raise `UsageError`, and nothing of it is left.

        If it returns early, with the state copied to host memory, `wait` tells of a failure.
        """
        self.wait()
        world, output_dir = self.backend.world, Path(self.config.output_dir)
        progress, lines = copy.deepcopy(progress), self.reporter.lines

        def explained(action: Callable[[], T]) -> T:
            with explaining_writes(output_dir):
                return action()

        def finish(world: World) -> None:
            checksums = replace(self.access, world=world).checksums(
                staging, world.on_main(partial(explained, partial(self._add_texts, staging, lines)), no_timeout=True)
            )
            world.on_main(lambda: self._complete(staging, checksums, progress), no_timeout=True)
            if keeps_to_limit:
                self._keep_to_limit(world, lines)

        def finish_in_background(world: World, write: Write) -> None:
            try:
                if world.device.type == "cuda":  # a new thread would take memory on GPU 0
                    torch.cuda.set_device(world.device)
                world.on_all(partial(explained, partial(write, world.own_group)))
                finish(world)
            finally:
                if world.is_main:
                    remove(staging)

        staging = output_dir / world.on_main(lambda: new_folder(output_dir, CHECKPOINT_STAGING).name, no_timeout=True)
        try:
            if self.models.moving_reference:
                self.models.moving_reference.save(staging / REFERENCE_FILE)
            if self.models.remembered:
                self.models.remembered.save(staging / SCORES_FILE)
            if may_return_early and self.background and self._hosts_have_room():
                stage = partial(self.backend.stage_state, staging / ENGINE_FOLDER)
                write = world.on_all(partial(explained, stage), no_timeout=True)
                thread = ThreadPoolExecutor(1, "checkpoint")
                self._pending = thread.submit(finish_in_background, self.background, write)
                thread.shutdown(wait=False)
            else:
                self.access.write(
                    staging, lambda each: explained(partial(self.backend.save_state, each / ENGINE_FOLDER))
                )
                finish(world)
        finally:
            if world.is_main and not self._pending:
                remove(staging)

    def _hosts_have_room(self) -> bool:
        """For each node's copies of the state. The steps may have taken memory that was free at the start."""
        world = self.backend.world
        on_node = world.gather_objects(world.first_of_node).count(world.first_of_node)
        needed = self.checkpoint_bytes * on_node / self.backend.traits.shards
        return not any(world.gather_objects(needed > host_budget(self.config.host_memory_gib)))

    def is_busy(self) -> bool:
        """On any rank."""
        return self._pending is not None and self.backend.world.any(not self._pending.done())

    def wait(self) -> bool:
        """False if the checkpoint in the background has failed."""
        pending, self._pending = self._pending, None
        try:
            return not pending or pending.result() is None
        except UsageError as error:
            logger.warning("A checkpoint has failed in the background: %s", error)
            return False

    def _add_texts(self, staging: Path, lines: str) -> list[str]:
        """Returns all the files."""
        (staging / METRICS_FILE).write_text(lines)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(staging / TOKENIZER_FOLDER)
        return files_in(staging)

    def keep_to_limit(self) -> None:
        self.wait()
        self._keep_to_limit(self.backend.world, self.reporter.lines)

    def _keep_to_limit(self, world: World, lines: str) -> None:
        """As in transformers, the best counts towards the limit, but the newest is kept beside it in any case."""

        def surplus() -> list[Path]:
            folders, best = list_checkpoints(Path(self.config.output_dir)), best_checkpoint(lines, self.config)
            if best in folders[:-limit]:
                return [folder for folder in folders[: -max(limit - 1, 1)] if folder != best]
            return folders[:-limit]

        if limit := self.config.save_total_limit or 0:
            _discard(surplus, world)

    def withdraw(self, step: int) -> None:
        self.wait()
        _discard(lambda: list(filter(Path.exists, [self._folder(step)])), self.backend.world)

    def _folder(self, step: int) -> Path:
        return Path(self.config.output_dir, f"checkpoint-{step}")

    def _complete(self, staging: Path, checksums: dict[str, str], progress: Progress) -> None:
        with explaining_writes(staging.parent):
            index = {
                "format_version": FORMAT_VERSION,
                "run": asdict(self.identity),
                "progress": asdict(progress),
                "file_sizes": {name: (staging / name).stat().st_size for name in checksums},
                "checksums": checksums,
            }
            index = json.loads(json.dumps(index, default=str))
            (staging / INDEX_FILE).write_text(json.dumps(index | {"checksum": hash_json(index)}, indent=2))
            publish(staging, self._folder(progress.step))
        logger.info("Wrote %s.", self._folder(progress.step))


def _discard(find: Callable[[], list[Path]], world: World) -> None:
    world.on_main(lambda: list(map(discard_if_possible, find())), no_timeout=True)


@contextmanager
def background_for(access: Access, world: World, config: Config) -> Iterator[World | None]:
    """The world in which a thread finishes checkpoints."""
    if config.save_strategy == "no" or access.nodes_apart:
        yield None
        return
    with world.on_hosts() as group:
        yield replace(world, own_group=group)
