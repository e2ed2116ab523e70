"""What a checkpoint holds: writing one, finding one, and checking that it is whole."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from dist_pref.backends.base import Backend
from dist_pref.errors import UsageError
from dist_pref.hashing import hash_json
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
from dist_pref.training.checkpoint.identity import RunIdentity
from dist_pref.training.checkpoint.transfer import Access
from dist_pref.training.checkpoint.weights import read_weights
from dist_pref.training.config import Config
from dist_pref.training.output.best import best_checkpoint
from dist_pref.training.output.reporting import METRICS_FILE, Reporter
from dist_pref.training.progress import Progress
from dist_pref.training.reference.sync import load_reference, save_reference
from dist_pref.training.setup.models import Models

logger = logging.getLogger(__name__)

# Format 2 was written after its step's line of metrics, and holds no rounding remainders of bf16 weights.
FORMAT_VERSION, _OLDEST_FORMAT = 3, 2
_INDEX_FILE, _ENGINE_FOLDER, _REFERENCE_FILE = "checkpoint.json", "engine", "reference.safetensors"
_SCORES_FILE, _TEMPLATE_FILE = "reference_scores.safetensors", "chat_template.jinja"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    index: bytes
    identity: RunIdentity
    progress: Progress
    metric_lines: str
    checksums: dict[str, str]

    @property
    def written_at(self) -> float:
        return (self.folder / _INDEX_FILE).stat().st_mtime

    @property
    def template_file(self) -> Path | None:
        return self.folder / _TEMPLATE_FILE if _TEMPLATE_FILE in self.checksums else None

    def weights(self) -> dict[str, Tensor]:
        """In this process alone."""
        self.verify(World.alone(on_gpu=False))
        return read_weights(self.folder / _ENGINE_FOLDER)

    def verify(self, world: World) -> None:
        found = self._access(world).checksums(self.folder, list(self.checksums))
        if changed := [name for name, checksum in self.checksums.items() if found[name] != checksum]:
            raise _damaged(self.folder, f"{changed[0]} is not as it was written")

    def load(self, models: Models, backend: Backend, output_dir: Path) -> None:
        access = self._access(backend.world)
        access.read(self.folder, output_dir, lambda folder: backend.load_state(folder / _ENGINE_FOLDER))
        if self.identity.config["sync_ref_model"] and models.reference:
            load_reference(models.reference.wrapper, self.folder / _REFERENCE_FILE, backend)
        if models.remembered and _SCORES_FILE in self.checksums:
            models.remembered.load(self.folder / _SCORES_FILE)
        logger.info("Resumed from %s.", self.folder)

    def _access(self, world: World) -> Access:
        sees = False
        with suppress(OSError):
            sees = (self.folder / _INDEX_FILE).read_bytes() == self.index
        return Access.agreed(sees, world)


def find_checkpoint(config: Config, world: World) -> Checkpoint | None:
    if not config.resume_from_checkpoint:
        return None
    if isinstance(config.resume_from_checkpoint, str):
        return world.on_main(partial(read_checkpoint, Path(config.resume_from_checkpoint)), patient=True)
    seen = world.gather_objects(list_checkpoints(Path(config.output_dir)))
    if seen[0]:
        return world.on_main(partial(read_checkpoint, seen[0][-1]), patient=True)
    if holders := [rank for rank, folders in enumerate(seen) if folders]:
        raise UsageError(
            f"The checkpoints in {config.output_dir} are on the node of rank {holders[0]}; "
            "make that the first node, or copy the newest to the first."
        )
    logger.warning("%s holds no checkpoint, so the run starts from its first step.", config.output_dir)
    return None


def is_checkpoint(folder: Path) -> bool:
    return (folder / _INDEX_FILE).is_file() and (folder / _ENGINE_FOLDER).is_dir()


def read_checkpoint(folder: Path) -> Checkpoint:
    if not (folder / _INDEX_FILE).exists() and not (folder / _ENGINE_FOLDER).exists():
        raise UsageError(f"{folder} has no {_INDEX_FILE}; only a checkpoint-N folder of dist_pref's can be resumed.")
    try:
        index = json.loads(text := (folder / _INDEX_FILE).read_bytes())
        if _OLDEST_FORMAT <= (version := index["format_version"]) <= FORMAT_VERSION:
            if index.pop("checksum") != hash_json(index):
                raise OSError(f"{_INDEX_FILE} is not as it was written")
            for name, size in index["file_sizes"].items():
                if (folder / name).stat().st_size != size:
                    raise OSError(f"{name} is not {size} bytes long")
            identity, progress = RunIdentity(**index["run"]), Progress(**index["progress"])
            lines = (folder / METRICS_FILE).read_text()
            if line := progress.own_line(folder.parent / METRICS_FILE):  # its evaluation need not be repeated
                lines += line
                progress.summarise()
            return Checkpoint(folder, text, identity, progress, lines, index["checksums"])
        if version < _OLDEST_FORMAT:
            raise ValueError(f"no release has written format {version}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, error) from error
    raise UsageError(f"{folder} has format {version}, from a newer dist_pref; upgrade to resume it.")


def _damaged(folder: Path, cause: object) -> UsageError:
    return UsageError(f"{folder} is damaged: {cause}. Move it away, and resume from the one before it.")


@dataclass(frozen=True)
class CheckpointWriter:
    config: Config
    identity: RunIdentity
    models: Models
    backend: Backend
    access: Access
    reporter: Reporter
    chat_template: str | None  # if it is not the model's own

    def save(self, progress: Progress) -> None:
        """If the disk refuses it, all ranks raise `UsageError`, and nothing of it is left."""
        world, reference = self.backend.world, self.models.reference
        output_dir = Path(self.config.output_dir)

        def write_state(folder: Path) -> None:
            with explaining_writes(output_dir):
                self.backend.save_state(folder / _ENGINE_FOLDER)

        def list_files() -> list[str]:
            with explaining_writes(output_dir):
                (staging / METRICS_FILE).write_text(self.reporter.lines)
                if self.chat_template:
                    (staging / _TEMPLATE_FILE).write_text(self.chat_template, encoding="utf-8")
            return files_in(staging)

        staging = output_dir / world.on_main(lambda: new_folder(output_dir, CHECKPOINT_STAGING).name, patient=True)
        try:
            self.access.write(staging, write_state)
            if self.config.sync_ref_model and reference:
                save_reference(reference.wrapper, staging / _REFERENCE_FILE, self.backend)
            if self.models.remembered:
                self.models.remembered.save(staging / _SCORES_FILE)
            checksums = self.access.checksums(staging, world.on_main(list_files, patient=True))
            world.on_main(lambda: self._complete(staging, checksums, progress), patient=True)
        finally:
            if world.is_main:
                remove(staging)

    def keep_to_limit(self) -> None:
        """As in transformers, the best counts towards the limit, but the newest is kept beside it in any case."""

        def surplus() -> list[Path]:
            folders = list_checkpoints(Path(self.config.output_dir))
            best = best_checkpoint(self.reporter.lines, self.config)
            if best in folders[:-limit]:
                return [folder for folder in folders[: -max(limit - 1, 1)] if folder != best]
            return folders[:-limit]

        if limit := self.config.save_total_limit or 0:
            self._discard(surplus)

    def withdraw(self, step: int) -> None:
        self._discard(lambda: list(filter(Path.exists, [self._folder(step)])))

    def _discard(self, find: Callable[[], list[Path]]) -> None:
        self.backend.world.on_main(lambda: list(map(discard_if_possible, find())), patient=True)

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
            (staging / _INDEX_FILE).write_text(json.dumps(index | {"checksum": hash_json(index)}, indent=2))
            publish(staging, self._folder(progress.step))
        logger.info("Wrote %s.", self._folder(progress.step))
