"""The folders of checkpoints. One is written under a hidden name and renamed when it is whole.

Rank 0's node holds them. A node that does not see its folder sends its files there, and is sent them to resume.
"""

import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dist_pref.errors import UsageError
from dist_pref.hashing import hash_file
from dist_pref.parallel.folders import copy_folder
from dist_pref.parallel.world import World

logger = logging.getLogger(__name__)

# How the names of temporary folders start. Each ends in a random token, so that neither a rank left over from an
# earlier launch nor a network file system's cache can take one for another.
CHECKPOINT_STAGING, FILE_STAGING = ".checkpoint-partial", ".model-partial"
_DISCARDED, _PROBE = ".checkpoint-discarded", ".checkpoint-probe"


@dataclass(frozen=True)
class Access:
    """Which ranks see a folder of rank 0's."""

    world: World
    ranks_that_see: list[int]
    # The first rank of each node that does not.
    nodes_apart: list[int]

    @classmethod
    def agreed(cls, sees: bool, world: World) -> "Access":
        answers = world.gather_objects((world.first_of_node, sees))
        nodes_apart = sorted({node for node, sees in answers if not sees})
        return cls(world, [rank for rank, (node, _) in enumerate(answers) if node not in nodes_apart], nodes_apart)

    @classmethod
    def to_write(cls, output_dir: Path, world: World) -> "Access":
        marker = world.on_main(lambda: new_folder(output_dir, _PROBE)).name
        access = cls.agreed((output_dir / marker).exists(), world)
        world.on_main((output_dir / marker).rmdir)
        return access

    def checksums(self, folder: Path, names: Sequence[str]) -> dict[str, str]:
        """The ranks share the reading."""
        ranks, rank = self.ranks_that_see, self.world.rank

        def read() -> dict[str, str]:
            mine = names[ranks.index(rank) :: len(ranks)] if rank in ranks else ()
            try:
                return {name: hash_file(folder / name) for name in mine}
            except OSError as error:
                raise UsageError(f"Cannot read {folder} on rank {rank}: {error}") from error

        parts = self.world.gather_objects(self.world.on_all(read, patient=True))
        return {name: checksum for part in parts for name, checksum in part.items()}

    def write(self, staging: Path, write: Callable[[Path], None]) -> None:
        """Each rank calls `write` with a folder that it sees. Afterwards all the files are in rank 0's `staging`."""
        with self._own_folder(staging, staging.parent) as folder:
            self.world.on_all(lambda: write(folder), patient=True)
            copy_folder(folder, staging, [[node, 0] for node in self.nodes_apart], self.world)

    def read(self, checkpoint: Path, output_dir: Path, read: Callable[[Path], None]) -> None:
        """Each rank calls `read` with a folder that holds the files of rank 0's `checkpoint`."""
        with self._own_folder(checkpoint, output_dir) as folder:
            if self.nodes_apart:
                copy_folder(checkpoint, folder, [[0, *self.nodes_apart]], self.world)
            self.world.on_all(lambda: read(folder), patient=True)

    @contextmanager
    def _own_folder(self, shared: Path, output_dir: Path) -> Iterator[Path]:
        world = self.world
        if not self.nodes_apart:
            yield shared
            return
        prefix, keeps_one = f".checkpoint-of-rank-{world.first_of_node}", world.rank in self.nodes_apart

        def make() -> Path:
            for leftover in (output_dir / prefix, *output_dir.glob(f"{prefix}-*")):
                remove(leftover)
            return new_folder(output_dir, prefix)

        made = world.gather_objects(world.on_all(make if keeps_one else lambda: shared, patient=True))
        try:
            yield shared if world.rank in self.ranks_that_see else made[world.first_of_node]
        finally:
            if keeps_one:
                remove(made[world.rank])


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
    prefixes = (CHECKPOINT_STAGING, FILE_STAGING, _DISCARDED, _PROBE)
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
        nearest = next(folder for folder in (output_dir.resolve(), *output_dir.resolve().parents) if folder.exists())
        free = shutil.disk_usage(nearest).free / 2**20
        raise UsageError(
            f"Cannot write to {output_dir}, where {free:,.0f} MiB are free: {error}. "
            "Any checkpoints there are whole; mend that, then go on with resume_from_checkpoint: true."
        ) from error
