"""Checkpoint folders. One is written under a hidden name and renamed when it is whole."""

import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from dist_pref.backends.base import Backend
from dist_pref.errors import UsageError
from dist_pref.parallel.world import World
from dist_pref.training.config import Config
from dist_pref.training.models import Models
from dist_pref.training.reference_sync import load_reference, save_reference
from dist_pref.training.reporting import METRICS_FILE, Progress
from dist_pref.training.resuming import RunIdentity

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_INDEX_FILE, _ENGINE_FOLDER, _REFERENCE_FILE = "checkpoint.json", "engine", "reference.safetensors"
_STAGING, _DISCARDED = ".checkpoint-partial", ".checkpoint-discarded"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    identity: RunIdentity
    progress: Progress
    metric_lines: str

    def load(self, models: Models, backend: Backend) -> None:
        self.identity.check_models(models.policy_fingerprint, models.reference_fingerprint)
        backend.load_state(self.folder / _ENGINE_FOLDER)
        if self.identity.config["sync_ref_model"] and models.reference:
            load_reference(models.reference.wrapper, self.folder / _REFERENCE_FILE, backend)
        logger.info("Resumed from %s.", self.folder)


def list_checkpoints(output_dir: Path) -> list[Path]:
    """Oldest first."""
    folders = [folder for folder in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", folder.name)]
    return sorted(folders, key=lambda folder: int(folder.name.rpartition("-")[2]))


def find_checkpoint(config: Config) -> Checkpoint | None:
    if not config.resume_from_checkpoint:
        return None
    if isinstance(config.resume_from_checkpoint, str):
        return _read(Path(config.resume_from_checkpoint))
    if folders := list_checkpoints(Path(config.output_dir)):
        return _read(folders[-1])
    logger.warning("%s holds no checkpoint, so the run starts from its first step.", config.output_dir)
    return None


def _read(folder: Path) -> Checkpoint:
    if not (folder / _INDEX_FILE).exists():
        raise UsageError(f"{folder} has no {_INDEX_FILE}; resume_from_checkpoint takes a checkpoint-N folder, or true.")
    try:
        index = json.loads((folder / _INDEX_FILE).read_bytes())
        if index["format_version"] > FORMAT_VERSION:
            raise UsageError(
                f"{folder} has format {index['format_version']}, from a newer dist_pref; upgrade to resume it."
            )
        for name, size in index["file_sizes"].items():
            if (folder / name).stat().st_size != size:
                raise OSError(f"{name} is not {size} bytes long")
        lines = (folder / METRICS_FILE).read_text()
        return Checkpoint(folder, RunIdentity(**index["run"]), Progress(**index["progress"]), lines)
    except (OSError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise UsageError(f"{folder} is damaged: {error}. Give an earlier one as resume_from_checkpoint.") from error


def check_shared_folder(output_dir: Path, world: World) -> None:
    """Each rank writes its part of a checkpoint, and rank 0 completes it."""
    marker = Path(world.on_main(lambda: tempfile.mkdtemp(prefix=".shared-", dir=output_dir))).name
    is_seen = world.gather_objects((output_dir / marker).exists())
    world.on_main((output_dir / marker).rmdir)
    if not all(is_seen):
        raise UsageError(
            f"Rank {is_seen.index(False)} does not see rank 0's {output_dir}. "
            "Put output_dir on a file system that all nodes share, or set save_strategy: no."
        )


def save_checkpoint(
    config: Config, identity: RunIdentity, progress: Progress, models: Models, backend: Backend
) -> None:
    output_dir, world = Path(config.output_dir), backend.world
    staging = output_dir / _STAGING

    def begin() -> None:
        with _writing(output_dir):
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()

    def complete() -> None:
        folder = output_dir / f"checkpoint-{progress.step}"
        with _writing(output_dir):
            shutil.copy(output_dir / METRICS_FILE, staging)
            sizes = {
                str(file.relative_to(staging)): file.stat().st_size for file in staging.rglob("*") if file.is_file()
            }
            index = {
                "format_version": FORMAT_VERSION,
                "run": asdict(identity),
                "progress": asdict(progress),
                "file_sizes": sizes,
            }
            (staging / _INDEX_FILE).write_text(json.dumps(index, indent=2))
            _flush(*staging.rglob("*"), staging)
            staging.rename(folder)
            _flush(output_dir)
            for stale in list_checkpoints(output_dir)[: -config.save_total_limit] if config.save_total_limit else ():
                discard(stale)
        logger.info("Wrote %s.", folder)

    world.on_main(begin)
    backend.save_state(staging / _ENGINE_FOLDER)
    if config.sync_ref_model and models.reference:
        save_reference(models.reference.wrapper, staging / _REFERENCE_FILE, backend)
    world.barrier()
    world.on_main(complete)


def discard(checkpoint: Path) -> None:
    """Renamed first, so that no half-deleted checkpoint is ever taken for a whole one."""
    discarded = checkpoint.with_name(_DISCARDED)
    shutil.rmtree(discarded, ignore_errors=True)
    shutil.rmtree(checkpoint.rename(discarded))


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _writing(output_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write a checkpoint to {output_dir}: {error}. The earlier ones are whole.") from error
