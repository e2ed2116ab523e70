"""What a checkpoint holds: writing one, finding one, and checking that it is whole."""

import json
import logging
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from dist_pref.backends.base import Backend
from dist_pref.errors import UsageError
from dist_pref.hashing import hash_json
from dist_pref.parallel.folders import files_in
from dist_pref.parallel.world import World
from dist_pref.training.checkpoint_folders import (
    STAGING,
    Access,
    discard,
    explaining_writes,
    list_checkpoints,
    make_empty,
    publish,
)
from dist_pref.training.config import Config
from dist_pref.training.models import Models
from dist_pref.training.reference_sync import load_reference, save_reference
from dist_pref.training.reporting import METRICS_FILE, Progress
from dist_pref.training.resuming import RunIdentity

logger = logging.getLogger(__name__)

# Format 1 lacks the checksums and a stream's position.
FORMAT_VERSION = 2
_INDEX_FILE, _ENGINE_FOLDER, _REFERENCE_FILE = "checkpoint.json", "engine", "reference.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    index: bytes
    identity: RunIdentity
    progress: Progress
    metric_lines: str
    checksums: dict[str, str]

    def verify(self, world: World) -> None:
        found = self._access(world).checksums(self.folder, list(self.checksums))
        if changed := [name for name, checksum in self.checksums.items() if found[name] != checksum]:
            raise _damaged(self.folder, f"{changed[0]} is not as it was written")

    def load(self, models: Models, backend: Backend, output_dir: Path) -> None:
        self.identity.check_models(models.policy_fingerprint, models.reference_fingerprint)
        with self._access(backend.world).reading(self.folder, output_dir) as folder:
            backend.load_state(folder / _ENGINE_FOLDER)
        if self.identity.config["sync_ref_model"] and models.reference:
            load_reference(models.reference.wrapper, self.folder / _REFERENCE_FILE, backend)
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
        return world.on_main(partial(_read, Path(config.resume_from_checkpoint)))
    seen = world.gather_objects(list_checkpoints(Path(config.output_dir)))
    if seen[0]:
        return world.on_main(partial(_read, seen[0][-1]))
    if holders := [rank for rank, folders in enumerate(seen) if folders]:
        raise UsageError(
            f"The checkpoints in {config.output_dir} are on the node of rank {holders[0]}; "
            "make that the first node, or copy the newest to the first."
        )
    logger.warning("%s holds no checkpoint, so the run starts from its first step.", config.output_dir)
    return None


def _read(folder: Path) -> Checkpoint:
    if not (folder / _INDEX_FILE).exists() and not (folder / _ENGINE_FOLDER).exists():
        raise UsageError(f"{folder} has no {_INDEX_FILE}; only a checkpoint-N folder of dist_pref's can be resumed.")
    try:
        index = json.loads(text := (folder / _INDEX_FILE).read_bytes())
        if (version := index["format_version"]) <= FORMAT_VERSION:
            if version > 1 and index.pop("checksum") != hash_json(index):
                raise OSError(f"{_INDEX_FILE} is not as it was written")
            for name, size in index["file_sizes"].items():
                if (folder / name).stat().st_size != size:
                    raise OSError(f"{name} is not {size} bytes long")
            identity, progress = RunIdentity(**index["run"]), Progress(**index["progress"])
            checksums = index["checksums"] if version > 1 else {}
            return Checkpoint(folder, text, identity, progress, (folder / METRICS_FILE).read_text(), checksums)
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

    def save(self, progress: Progress) -> None:
        world, reference = self.backend.world, self.models.reference
        output_dir = Path(self.config.output_dir)
        staging = output_dir / STAGING

        def begin() -> None:
            make_empty(staging)
            with explaining_writes(output_dir):
                shutil.copy(output_dir / METRICS_FILE, staging)

        world.on_main(begin)
        with explaining_writes(output_dir), self.access.writing(staging) as folder:
            self.backend.save_state(folder / _ENGINE_FOLDER)
        if self.config.sync_ref_model and reference:
            save_reference(reference.wrapper, staging / _REFERENCE_FILE, self.backend)
        checksums = self.access.checksums(staging, world.on_main(lambda: files_in(staging)))
        world.on_main(lambda: self._complete(staging, checksums, progress))

    def _complete(self, staging: Path, checksums: dict[str, str], progress: Progress) -> None:
        folder, limit = staging.with_name(f"checkpoint-{progress.step}"), self.config.save_total_limit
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
            publish(staging, folder)
            # While steps are skipped the run may have diverged, and an older checkpoint be the last good one.
            for stale in list_checkpoints(staging.parent)[:-limit] if limit and not progress.skipped_in_a_row else ():
                discard(stale)
        logger.info("Wrote %s.", folder)
