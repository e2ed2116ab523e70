"""The folders of checkpoints. One is written under a hidden name and renamed when it is whole.

Rank 0's node holds them. A node that does not see its folder sends its files there, and is sent them to resume.
"""

import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dist_pref.errors import UsageError
from dist_pref.host_memory import nearest_folder

logger = logging.getLogger(__name__)

# How the names of temporary folders start. Each ends in a random token, so that neither a rank left over from an
# earlier launch nor a network file system's cache can take one for another.
CHECKPOINT_STAGING, FILE_STAGING, PROBE = ".checkpoint-partial", ".model-partial", ".checkpoint-probe"
_DISCARDED = ".checkpoint-discarded"


def list_checkpoints(output_dir: Path) -> list[Path]:
    """Oldest first."""
    folders = [folder for folder in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", folder.name)]
    return sorted(folders, key=lambda folder: int(folder.name.rpartition("-")[2]))


def _new_name(parent: Path, prefix: str) -> Path:
    return parent / f"{prefix}-{secrets.token_hex(8)}"


def new_folder(parent: Path, prefix: str) -> Path:
    """Unlike `mkdtemp`'s, it has the usual permissions, which a checkpoint keeps."""
    with explaining_writes(parent):
        (folder := _new_name(parent, prefix)).mkdir(parents=True)
    return folder


def remove(folder: Path) -> None:
    """Of a link, only the link. What cannot be deleted now is a leftover for the next start."""
    with suppress(OSError):
        folder.unlink()
    shutil.rmtree(folder, ignore_errors=True)


def publish(staging: Path, folder: Path) -> None:
    flush(*staging.rglob("*"), staging)
    staging.rename(folder)
    flush(folder.parent)


def discard(checkpoint: Path) -> None:
    """Renamed first, so that no half-deleted checkpoint is ever taken for a whole one."""
    remove(checkpoint.rename(_new_name(checkpoint.parent, _DISCARDED)))


def discard_if_possible(checkpoint: Path) -> None:
    """For one that is only old, which is no reason to end a run."""
    try:
        discard(checkpoint)
    except OSError as error:
        logger.warning("Cannot delete %s: %s", checkpoint, error)


def leftovers(output_dir: Path) -> list[Path]:
    """The temporary folders of a run that was killed."""
    prefixes = (CHECKPOINT_STAGING, FILE_STAGING, _DISCARDED, PROBE)
    return [folder for prefix in prefixes for folder in output_dir.glob(f"{prefix}*")]


def flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def explaining_writes(output_dir: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Libraries written in Rust raise their own types.
        if not isinstance(error, OSError) and "(os error" not in str(error):
            raise
        free = shutil.disk_usage(nearest_folder(output_dir)).free / 2**20
        raise UsageError(
            f"Cannot write to {output_dir}, where {free:,.0f} MiB are free: {error}. "
            "Any checkpoints there are whole; mend that, then go on with resume_from_checkpoint: true."
        ) from error


def files_in(folder: Path) -> list[str]:
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())
