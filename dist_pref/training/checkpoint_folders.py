"""The folders of checkpoints. One is written under a hidden name and renamed when it is whole.

Rank 0's node holds them. A node that does not see its folder sends its files there, and is sent them to resume.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dist_pref.errors import UsageError
from dist_pref.hashing import hash_file
from dist_pref.parallel.folders import copy_folder
from dist_pref.parallel.world import World

STAGING, _DISCARDED = ".checkpoint-partial", ".checkpoint-discarded"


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
        marker = Path(world.on_main(lambda: tempfile.mkdtemp(prefix=".checkpoint-probe-", dir=output_dir))).name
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

        return {k: v for part in self.world.gather_objects(self.world.on_all(read)) for k, v in part.items()}

    @contextmanager
    def writing(self, staging: Path) -> Iterator[Path]:
        """Yields where this rank writes. Afterwards all the files are in rank 0's `staging`."""
        with self._own_folder(staging, staging.parent) as folder:
            yield folder
            self.world.barrier()
            copy_folder(folder, staging, [[node, 0] for node in self.nodes_apart], self.world)

    @contextmanager
    def reading(self, checkpoint: Path, output_dir: Path) -> Iterator[Path]:
        """Yields where this rank finds the files of rank 0's `checkpoint`."""
        with self._own_folder(checkpoint, output_dir) as folder:
            if self.nodes_apart:
                copy_folder(checkpoint, folder, [[0, *self.nodes_apart]], self.world)
            yield folder
            self.world.barrier()

    @contextmanager
    def _own_folder(self, shared: Path, output_dir: Path) -> Iterator[Path]:
        world = self.world
        own = output_dir / f".checkpoint-of-rank-{world.first_of_node}"
        keeps_one = world.rank in self.nodes_apart
        world.on_all(lambda: make_empty(own) if keeps_one else None)
        try:
            yield shared if world.rank in self.ranks_that_see else own
        finally:
            if keeps_one:
                shutil.rmtree(own, ignore_errors=True)


def list_checkpoints(output_dir: Path) -> list[Path]:
    """Oldest first."""
    folders = [folder for folder in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", folder.name)]
    return sorted(folders, key=lambda folder: int(folder.name.rpartition("-")[2]))


def make_empty(folder: Path) -> None:
    with explaining_writes(folder.parent):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)


def publish(staging: Path, folder: Path) -> None:
    flush(*staging.rglob("*"), staging)
    staging.rename(folder)
    flush(folder.parent)


def discard(checkpoint: Path) -> None:
    """Renamed first, so that no half-deleted checkpoint is ever taken for a whole one."""
    discarded = checkpoint.with_name(_DISCARDED)
    shutil.rmtree(discarded, ignore_errors=True)
    shutil.rmtree(checkpoint.rename(discarded))


def remove_leftovers(output_dir: Path) -> None:
    for folder in (output_dir / STAGING, output_dir / _DISCARDED, *output_dir.glob(".checkpoint-probe-*")):
        shutil.rmtree(folder, ignore_errors=True)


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
