"""Copies folders between nodes that share no file system."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from dist_pref.errors import UsageError
from dist_pref.parallel.world import World

_BYTES_AT_ONCE = 64 << 20


def files_in(folder: Path) -> list[str]:
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


def copy_folder(source: Path, sender: int, destination: Path, receivers: list[int], world: World) -> None:
    """Every rank calls it. Each path counts only on the ranks that it is named with."""

    def pass_on(piece: Any) -> Any:
        box = [piece]
        dist.broadcast_object_list(box, sender, group)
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

    with world.on_hosts([sender, *receivers]) as group:
        world.on_all(send if world.rank == sender else receive if world.rank in receivers else lambda: None)


def _pieces(folder: Path) -> Iterator[tuple[str, bool, bytes]]:
    for name in files_in(folder):
        with (folder / name).open("rb") as file:
            yield name, True, file.read(_BYTES_AT_ONCE)
            while content := file.read(_BYTES_AT_ONCE):
                yield name, False, content
