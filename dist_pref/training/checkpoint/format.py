"""What a checkpoint holds: finding one, reading it, and checking that it is whole."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from dist_pref.backends.base import Backend
from dist_pref.common.hashing import hash_json
from dist_pref.common.host_memory import Spiller
from dist_pref.errors import UsageError
from dist_pref.parallel.world import World
from dist_pref.training.checkpoint.folders import list_checkpoints
from dist_pref.training.checkpoint.identity import RunIdentity
from dist_pref.training.checkpoint.transfer import Access
from dist_pref.training.checkpoint.weights import read_weights
from dist_pref.training.config import Config
from dist_pref.training.output.reporting import METRICS_FILE
from dist_pref.training.progress import Progress
from dist_pref.training.setup.models import Models

logger = logging.getLogger(__name__)

# Format 2 was written after its step's line of metrics, and holds no rounding remainders of bf16 weights.
# Format 3 holds them as floats, and its reference's scores are of weights that were rounded to nearest.
FORMAT_VERSION, _OLDEST_FORMAT = 4, 2
INDEX_FILE, ENGINE_FOLDER, REFERENCE_FILE = "checkpoint.json", "engine", "reference.safetensors"
SCORES_FILE, TOKENIZER_FOLDER = "reference_scores.safetensors", "tokenizer"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    version: int
    index: bytes
    identity: RunIdentity
    progress: Progress
    metric_lines: str
    checksums: dict[str, str]

    @property
    def written_at(self) -> float:
        return (self.folder / INDEX_FILE).stat().st_mtime

    @property
    def tokenizer_folder(self) -> Path | None:
        is_held = any(name.startswith(f"{TOKENIZER_FOLDER}/") for name in self.checksums)
        return self.folder / TOKENIZER_FOLDER if is_held else None

    def weights(self, spiller: Spiller) -> dict[str, Tensor]:
        """In this process alone."""
        self.verify(World.alone(on_gpu=False))
        return {name: spiller.hold(weight) for name, weight in read_weights(self.folder / ENGINE_FOLDER)}

    def verify(self, world: World) -> None:
        found = self._access(world).checksums(self.folder, list(self.checksums))
        if changed := [name for name, checksum in self.checksums.items() if found[name] != checksum]:
            raise _damaged(self.folder, f"{changed[0]} is not as it was written")

    def load(self, models: Models, backend: Backend, output_dir: Path) -> None:
        access = self._access(backend.world)
        access.read(self.folder, output_dir, lambda folder: backend.load_state(folder / ENGINE_FOLDER))
        if models.moving_reference:
            models.moving_reference.load(self.folder / REFERENCE_FILE)
        has_stale_scores = self.version < 4 and models.reference is not None and models.reference.is_rounded
        if models.remembered and SCORES_FILE in self.checksums and not has_stale_scores:
            models.remembered.load(self.folder / SCORES_FILE)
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
        if _OLDEST_FORMAT <= (version := index["format_version"]) <= FORMAT_VERSION:
            if index.pop("checksum") != hash_json(index):
                raise OSError(f"{INDEX_FILE} is not as it was written")
            for name, size in index["file_sizes"].items():
                if (folder / name).stat().st_size != size:
                    raise OSError(f"{name} is not {size} bytes long")
            identity, progress = RunIdentity(**index["run"]), Progress(**index["progress"])
            lines = (folder / METRICS_FILE).read_text()
            if line := progress.own_line(folder.parent / METRICS_FILE):  # its evaluation need not be repeated
                lines += line
                progress.summarise()
            return Checkpoint(folder, version, text, identity, progress, lines, index["checksums"])
        if version < _OLDEST_FORMAT:
            raise ValueError(f"no release has written format {version}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, error) from error
    raise UsageError(f"{folder} has format {version}, from a newer dist_pref; upgrade to resume it.")


def _damaged(folder: Path, cause: object) -> UsageError:
    return UsageError(f"{folder} is damaged: {cause}. Move it away, and resume from the one before it.")
