"""Creates, finds and deletes checkpoint folders. Each is written under a hidden name, and renamed when complete.

The checkpoints are on rank 0's node. `transfer.py` serves the nodes that cannot see its folder.
"""

import fcntl
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dist_pref.common.host_memory import SPILL_PREFIX, nearest_folder
from dist_pref.errors import UsageError

logger = logging.getLogger(__name__)

# The prefixes of temporary folders. Each name ends in a random token, so that a rank left over from an earlier launch,
# or a network file system's cache, cannot confuse two such folders.
CHECKPOINT_STAGING, FILE_STAGING, PROBE = ".checkpoint-partial", ".model-partial", ".checkpoint-probe"
_DISCARDED, _EXPORT_STAGING = ".checkpoint-discarded", ".export-partial"
# Marks the export of a checkpoint that a later run in the same folder has replaced.
SUPERSEDED_FILE = ".superseded"


def checkpoint_folder(output_dir: Path | str, step: int) -> Path:
    return Path(output_dir, f"checkpoint-{step}")


def list_checkpoints(output_dir: Path) -> list[Path]:
    """Returns the checkpoints' folders, oldest first."""
    folders = [folder for folder in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", folder.name)]
    return sorted(folders, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def list_exports(output_dir: Path) -> dict[Path, int]:
    """Returns the exports that were made so that a run could start from a checkpoint, each with its step."""
    found = (re.fullmatch(r"model-at-step-(\d+)-\w+", folder.name) for folder in sorted(output_dir.glob("model-at-*")))
    return {output_dir / name[0]: int(name[1]) for name in found if name}


def supersede_exports(output_dir: Path, after_step: int) -> None:
    """Marks the exports after `after_step` as an earlier run's. They are not deleted, since adapters may name them."""
    for folder, step in list_exports(output_dir).items():
        if step > after_step:
            (folder / SUPERSEDED_FILE).touch()


def _new_name(parent: Path, prefix: str) -> Path:
    return parent / f"{prefix}-{secrets.token_hex(8)}"


def new_folder(parent: Path, prefix: str) -> Path:
    """Makes a folder with a random name. Unlike `mkdtemp`, it gives the usual permissions, which checkpoints need."""
    with explaining_writes(parent):
        (folder := _new_name(parent, prefix)).mkdir(parents=True)
    return folder


@contextmanager
def staging_in(output_dir: Path) -> Iterator[Path]:
    """Yields a hidden folder for files that are not yet complete. Whatever is left in it is deleted afterwards."""
    staging = new_folder(output_dir, FILE_STAGING)
    try:
        with explaining_writes(output_dir):
            yield staging
    finally:
        remove(staging)


def remove(folder: Path) -> None:
    """Deletes a folder, or a link but not its target. It never raises: the next run deletes whatever is left."""
    with suppress(OSError):
        folder.unlink()
    shutil.rmtree(folder, ignore_errors=True)


def publish(staging: Path, folder: Path) -> None:
    flush(*staging.rglob("*"), staging)
    staging.rename(folder)
    flush(folder.parent)


def discard(checkpoint: Path) -> None:
    """Deletes a checkpoint. It is renamed first, so that a half-deleted one is never taken for a complete one."""
    remove(checkpoint.rename(_new_name(checkpoint.parent, _DISCARDED)))


def discard_if_possible(*checkpoints: Path) -> None:
    """Only warns if a checkpoint cannot be deleted, since that is no reason to end a run."""
    for checkpoint in filter(os.path.lexists, checkpoints):
        try:
            discard(checkpoint)
        except OSError as error:
            logger.warning("Cannot delete %s: %s", checkpoint, error)


def leftovers(output_dir: Path) -> list[Path]:
    """Returns the temporary folders and files that a killed run has left."""
    prefixes = (CHECKPOINT_STAGING, FILE_STAGING, _DISCARDED, PROBE, SPILL_PREFIX)
    return [folder for prefix in prefixes for folder in output_dir.glob(f"{prefix}*")]


def remove_leftovers(output_dir: Path) -> None:
    """Only the run that has locked `output_dir` may call this."""
    for folder in leftovers(output_dir):
        remove(folder)
    remove_killed_exports(output_dir)


@contextmanager
def export_workspace(parent: Path) -> Iterator[Path]:
    """Yields a hidden folder. It is locked while in use, so that others can tell if a killed export has left it."""
    remove_killed_exports(parent)
    with opened(folder := new_folder(parent, _EXPORT_STAGING)) as descriptor:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield folder
        finally:
            remove(folder)


def remove_killed_exports(parent: Path) -> None:
    for folder in parent.glob(f"{_EXPORT_STAGING}-*"):
        with suppress(OSError), opened(folder) as descriptor:
            if any(folder.iterdir()):  # an empty folder may be about to be locked
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove(folder)


@contextmanager
def opened(path: Path) -> Iterator[int]:
    """Yields a descriptor of a file or folder. Closing it releases any lock that was taken on it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def flush(*paths: Path) -> None:
    for path in paths:
        with opened(path) as descriptor:
            os.fsync(descriptor)


@contextmanager
def explaining_writes(output_dir: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Libraries written in Rust, such as safetensors, raise their own types in place of `OSError`.
        if not isinstance(error, OSError) and "(os error" not in str(error):
            raise
        free = shutil.disk_usage(nearest_folder(output_dir)).free / 2**20
        raise UsageError(
            f"Cannot write to {output_dir}, where {free:,.0f} MiB are free: {error}. "
            "Any checkpoints there are whole; mend that, then go on with resume_from_checkpoint: true."
        ) from error


def files_in(folder: Path) -> list[str]:
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())
