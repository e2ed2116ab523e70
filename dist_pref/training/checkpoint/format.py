"""What a checkpoint holds: finding one, reading it, and checking that it is whole."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from dist_pref.backends.base import Backend
from dist_pref.backends.checkpoints import read_weights
from dist_pref.common.hashing import hash_json
from dist_pref.common.host_memory import Spiller
from dist_pref.errors import UsageError
from dist_pref.parallel.world import World
from dist_pref.training import upgrade
from dist_pref.training.checkpoint.folders import list_checkpoints
from dist_pref.training.checkpoint.identity import RunIdentity
from dist_pref.training.checkpoint.transfer import Access
from dist_pref.training.config import Config
from dist_pref.training.output.history import METRICS_FILE, Record, read_records
from dist_pref.training.progress import Progress
from dist_pref.training.reference.reference import Reference

logger = logging.getLogger(__name__)

FORMAT_VERSION = 4
INDEX_FILE, ENGINE_FOLDER, TOKENIZER_FOLDER = "checkpoint.json", "engine", "tokenizer"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    version: int
    index: bytes  # rank 0's index file; a rank that reads the same bytes sees the same folder
    identity: RunIdentity
    progress: Progress
    records: list[Record]
    checksums: dict[str, str]

    @property
    def tokenizer_folder(self) -> Path | None:
        is_held = any(name.startswith(f"{TOKENIZER_FOLDER}/") for name in self.checksums)
        return self.folder / TOKENIZER_FOLDER if is_held else None

    @property
    def export_name(self) -> str:
        """The name of the folder to which this checkpoint is exported when a run starts from it."""
        return f"model-at-step-{self.progress.step}-{hash_json(self.checksums)[:8]}"

    def weights(self, spiller: Spiller) -> dict[str, Tensor]:
        """Reads the trained weights in this process alone, whichever backend wrote them."""
        self.verify(World.alone(on_gpu=False))
        return {name: spiller.hold(weight) for name, weight in read_weights(self.folder / ENGINE_FOLDER)}

    def verify(self, world: World) -> None:
        found = self._access(world).checksums(self.folder, list(self.checksums))
        if changed := [name for name, checksum in self.checksums.items() if found[name] != checksum]:
            raise _damaged(self.folder, f"{changed[0]} is not as it was written")

    def load(self, reference: Reference | None, backend: Backend, output_dir: Path) -> None:
        access = self._access(backend.world)
        access.read(self.folder, output_dir, lambda folder: backend.load_state(folder / ENGINE_FOLDER))
        if reference:
            reference.load(self.folder, self.version, self.checksums)
        logger.info("Resumed from %s.", self.folder)

    def _access(self, world: World) -> Access:
        sees = False
        with suppress(OSError):
            sees = (self.folder / INDEX_FILE).read_bytes() == self.index
        return Access.agreed(sees, world)


def find_checkpoint(config: Config, world: World) -> Checkpoint | None:
    if not config.resume_from_checkpoint:
        return None
    if isinstance(config.resume_from_checkpoint, str):
        return world.on_main(partial(read_checkpoint, Path(config.resume_from_checkpoint)), no_timeout=True)
    seen = world.gather_objects(list_checkpoints(Path(config.output_dir)))
    if seen[0]:
        return world.on_main(partial(read_checkpoint, seen[0][-1]), no_timeout=True)
    if holders := [rank for rank, folders in enumerate(seen) if folders]:
        raise UsageError(
            f"The checkpoints in {config.output_dir} are on the node of rank {holders[0]}; "
            "make that the first node, or copy the newest to the first."
        )
    if world.is_main:
        logger.warning("%s holds no checkpoint, so the run starts from its first step.", config.output_dir)
    return None


def is_checkpoint(folder: Path) -> bool:
    return (folder / INDEX_FILE).is_file() and (folder / ENGINE_FOLDER).is_dir()


def read_checkpoint(folder: Path) -> Checkpoint:
    if not (folder / INDEX_FILE).exists() and not (folder / ENGINE_FOLDER).exists():
        raise UsageError(f"{folder} has no {INDEX_FILE}; only a checkpoint-N folder of dist_pref's can be resumed.")
    try:
        index = json.loads(text := (folder / INDEX_FILE).read_bytes())
        if (version := index["format_version"]) < upgrade.OLDEST_CHECKPOINT_FORMAT:
            raise ValueError(f"no release has written format {version}")
        if version <= FORMAT_VERSION:
            _check_index(index, folder)
            defaults = {key: field.default for key, field in Config.model_fields.items()}
            identity = RunIdentity(**upgrade.checkpoint_identity(index["run"], defaults))
            progress, records = Progress(**index["progress"]), read_records(folder / METRICS_FILE)
            if progress.step_metrics and (logged := _logged_since(progress, folder.parent)):
                records.append(logged)  # so that the step's evaluation is not repeated
                progress.take_summary()
            return Checkpoint(folder, version, text, identity, progress, records, index["checksums"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, error) from error
    raise UsageError(f"{folder} has format {version}, from a newer dist_pref; upgrade to resume it.")


def _check_index(index: dict[str, Any], folder: Path) -> None:
    """Checks the index and the files' sizes, which is quick. `Checkpoint.verify` also hashes the files."""
    if index.pop("checksum") != hash_json(index):
        raise OSError(f"{INDEX_FILE} is not as it was written")
    for name, size in index["file_sizes"].items():
        if (folder / name).stat().st_size != size:
            raise OSError(f"{name} is not {size} bytes long")


def _logged_since(progress: Progress, output_dir: Path) -> Record | None:
    """A checkpoint is written before its step is logged. Returns that step's record if the run got to log it."""
    with suppress(OSError):
        for record in read_records(output_dir / METRICS_FILE):
            # Another run in the same folder may have logged the same step, but not with the same runtime.
            if (record["step"], record.get("train_runtime")) == (progress.step, progress.train_runtime):
                return record
    return None


def _damaged(folder: Path, cause: object) -> UsageError:
    return UsageError(f"{folder} is damaged: {cause}. Move it away, and resume from the one before it.")
