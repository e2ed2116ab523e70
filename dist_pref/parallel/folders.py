"""Copies folders between nodes that share no file system."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from dist_pref.errors import UsageError
from dist_pref.parallel.world import World

_BYTES_AT_ONCE = 64 << 20


def files_in(folder: Path) -> list[str]:
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


def copy_folder(source: Path, destination: Path, routes: list[list[int]], world: World) -> None:
    """Every rank calls it. On each route of ranks, the first one's `source` goes to the others' `destination`."""
    if routes:
        with world.on_hosts() as group:
            for route in routes:
                world.on_all(partial(_relay, source, destination, route, world.rank, group), group=group)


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
            for piece in _pieces(source):
                pass_on(piece)
        except OSError as error:
            raise UsageError(f"Cannot read {source}: {error}") from error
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
            for _ in pieces:  # the sender goes on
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
