"""Lets every rank write and read a checkpoint, even on nodes that share no file system with rank 0."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from dist_pref.common.hashing import hash_file
from dist_pref.errors import UsageError, as_usage_error
from dist_pref.parallel.world import World
from dist_pref.training.checkpoint.folders import PROBE, files_in, new_folder, remove

_BYTES_AT_ONCE = 64 << 20


def copy_folder(source: Path, destination: Path, routes: list[list[int]], world: World) -> None:
    """Copies `source` on each route's first rank to `destination` on the route's other ranks. Every rank calls it."""
    for route in routes:
        world.on_all(partial(_relay, source, destination, route, world.rank, world.host_group), no_timeout=True)


def _relay(source: Path, destination: Path, route: list[int], rank: int, group: Any) -> None:
    """Each rank hands every piece to the next, so that no link carries the folder twice."""

    def pass_on(piece: Any) -> Any:
        box, place = [piece], route.index(rank)
        if place:
            dist.recv_object_list(box, route[place - 1], group)
        if rank != route[-1]:
            dist.send_object_list(box, route[place + 1], group)
        return box[0]

    def send() -> None:
        try:
            with as_usage_error(f"Cannot read {source}"):
                for piece in _pieces(source):
                    pass_on(piece)
        finally:
            pass_on(None)

    def receive() -> None:
        pieces = iter(lambda: pass_on(None), None)
        try:
            for name, is_first, content in pieces:
                (destination / name).parent.mkdir(parents=True, exist_ok=True)
                with (destination / name).open("wb" if is_first else "ab") as file:
                    file.write(content)
        except OSError as error:
            for _ in pieces:  # keep receiving, or the sender would hang
                pass
            raise UsageError(f"Cannot write to {destination}: {error}. Make room, and resume.") from error

    if rank == route[0]:
        send()
    elif rank in route:
        receive()


def _pieces(folder: Path) -> Iterator[tuple[str, bool, bytes]]:
    for name in files_in(folder):
        with (folder / name).open("rb") as file:
            yield name, True, file.read(_BYTES_AT_ONCE)
            while content := file.read(_BYTES_AT_ONCE):
                yield name, False, content


@dataclass(frozen=True)
class Access:
    """Which ranks can see a folder that is on rank 0's node."""

    world: World
    ranks_that_see: list[int]
    # The first rank of each node that cannot see the folder.
    nodes_apart: list[int]

    @classmethod
    def agreed(cls, sees: bool, world: World) -> "Access":
        answers = world.gather_objects((world.first_of_node, sees))
        nodes_apart = sorted({node for node, sees in answers if not sees})
        return cls(world, [rank for rank, (node, _) in enumerate(answers) if node not in nodes_apart], nodes_apart)

    @classmethod
    def to_write(cls, output_dir: Path, world: World) -> "Access":
        marker = world.on_main(lambda: new_folder(output_dir, PROBE)).name
        access = cls.agreed((output_dir / marker).exists(), world)
        world.on_main((output_dir / marker).rmdir)
        return access

    def checksums(self, folder: Path, names: Sequence[str]) -> dict[str, str]:
        """Returns the checksum of each file. The ranks that see the folder share the work."""
        ranks, rank = self.ranks_that_see, self.world.rank

        def read() -> dict[str, str]:
            mine = names[ranks.index(rank) :: len(ranks)] if rank in ranks else ()
            with as_usage_error(f"Cannot read {folder} on rank {rank}"):
                return {name: hash_file(folder / name) for name in mine}

        parts = self.world.gather_objects(self.world.on_all(read, no_timeout=True))
        return {name: checksum for part in parts for name, checksum in part.items()}

    def write(self, staging: Path, write: Callable[[Path], None]) -> None:
        """Each rank calls `write` with a folder that it sees. Afterwards all the files are in rank 0's `staging`."""
        with self._own_folder(staging, staging.parent) as folder:
            self.world.on_all(lambda: write(folder), no_timeout=True)
            copy_folder(folder, staging, [[node, 0] for node in self.nodes_apart], self.world)

    def read(self, checkpoint: Path, output_dir: Path, read: Callable[[Path], None]) -> None:
        """Each rank calls `read` with a folder that holds the files of rank 0's `checkpoint`."""
        with self._own_folder(checkpoint, output_dir) as folder:
            if self.nodes_apart:
                copy_folder(checkpoint, folder, [[0, *self.nodes_apart]], self.world)
            self.world.on_all(lambda: read(folder), no_timeout=True)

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

        made = world.gather_objects(world.on_all(make if keeps_one else lambda: shared, no_timeout=True))
        try:
            yield shared if world.rank in self.ranks_that_see else made[world.first_of_node]
        finally:
            if keeps_one:
                remove(made[world.rank])
