"""The run's folder: what may be written there, the resolved config, and the final model. Rank 0 calls these."""

import fcntl
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from dist_pref.errors import UsageError
from dist_pref.parallel.folders import files_in
from dist_pref.training.checkpoint_folders import (
    discard,
    explaining_writes,
    flush,
    list_checkpoints,
    make_empty,
    remove_leftovers,
)
from dist_pref.training.config import Config
from dist_pref.training.inputs import Inputs
from dist_pref.training.summary import write_summary
from dist_pref.training.trained_model import TrainedModel

logger = logging.getLogger(__name__)

CONFIG_FILE, _STAGING = "dist_pref.yaml", ".model-partial"
_WEIGHT_FILES = (
    "model.safetensors",
    "model-[0-9]*-of-*[0-9].safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "adapter_config.json",
)


def _saved_weights(folder: Path) -> list[Path]:
    return [file for pattern in _WEIGHT_FILES for file in folder.glob(pattern)]


def _is_in(checkpoint: Path | None, folder: Path) -> bool:
    return checkpoint is not None and checkpoint.resolve().parent == folder.resolve()


def _superseded(folder: Path, resumed: Path | None) -> list[Path]:
    """The folder's checkpoints that do not lead up to this run."""
    checkpoints = list_checkpoints(folder)
    own = [index for index, other in enumerate(checkpoints) if resumed and other.resolve() == resumed.resolve()]
    return checkpoints[own[0] + 1 :] if own else checkpoints


@contextmanager
def holding_output_dir(config: Config) -> Iterator[None]:
    """The system lets go of the lock when the process ends, however it does."""
    folder = Path(config.output_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UsageError(f"Cannot write to output_dir: {error}") from error
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another run is writing to {folder}. Stop it, or choose another output_dir.") from None
        except OSError:  # some network file systems have no locks
            pass
        yield
    finally:
        os.close(descriptor)


def check_output_dir(config: Config, sources: list[str], resumed: Path | None) -> None:
    folder = Path(config.output_dir)
    lost = {checkpoint.resolve() for checkpoint in _superseded(folder, resumed)}
    read = [Path(source).resolve() for source in sources]
    if any(source == folder.resolve() or lost & {source, *source.parents} for source in read):
        raise UsageError(
            "output_dir holds a model that this run reads, which would be lost; choose another output_dir."
        )
    if resumed and _is_in(resumed, folder) and lost and not config.overwrite_output_dir:
        raise UsageError(
            f"{folder} holds checkpoints later than {resumed.name}. Choose another output_dir, "
            "or set overwrite_output_dir to delete them."
        )
    if not _is_in(resumed, folder) and not config.overwrite_output_dir:
        if list_checkpoints(folder):
            raise UsageError(
                f"{folder} already holds a run's checkpoints. Set resume_from_checkpoint: true to go on with it, "
                "choose another output_dir, or set overwrite_output_dir."
            )
        if _saved_weights(folder) or any(folder.glob("pytorch_model*.bin")):
            raise UsageError(f"{folder} already holds a model. Choose another output_dir, or set overwrite_output_dir.")


def prepare_output_dir(config: Config, resumed: Path | None) -> None:
    """Called once the models have loaded, so that a run that cannot start deletes nothing."""
    folder = Path(config.output_dir)
    with explaining_writes(folder):
        remove_leftovers(folder)
        for checkpoint in _superseded(folder, resumed):
            discard(checkpoint)
        (folder / CONFIG_FILE).write_text(yaml.safe_dump(config.resolved(), allow_unicode=True), encoding="utf-8")


def save_model(result: TrainedModel, inputs: Inputs, config: Config) -> None:
    """An earlier model in the folder stays whole until the new one is written."""
    folder = Path(config.output_dir)
    make_empty(staging := folder / _STAGING)
    with explaining_writes(folder):
        try:
            result.write(staging)
            flush(*staging.rglob("*"))
        except Exception:
            shutil.rmtree(staging)
            raise
        stale = set(_saved_weights(folder))
        for name in files_in(staging):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            stale.discard((staging / name).replace(folder / name))
        for file in stale:
            file.unlink()
        shutil.rmtree(staging)
        flush(folder)
        logger.info("Saved the %s to %s.", "adapter" if inputs.trains_adapter else "model", folder)
        write_summary(config, inputs.policy.base.name, is_adapter=inputs.trains_adapter)
