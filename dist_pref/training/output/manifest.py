"""Records which files of `output_dir` a run wrote, so that no file of the user's is ever destroyed."""

import itertools
import json
import logging
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dist_pref.common.hashing import hash_file
from dist_pref.training.checkpoint.folders import FILE_STAGING, files_in, flush

logger = logging.getLogger(__name__)

MANIFEST_FILE = "dist_pref_files.json"
_FORMAT_VERSION = 1


@dataclass
class Manifest:
    folder: Path
    # Each file's checksum. None means that the file is ours whatever it holds, such as a log that still grows.
    written: dict[str, str | None] = field(default_factory=dict)
    # Files that are not ours, but that a run has been allowed to replace.
    released: list[str] = field(default_factory=list)
    # Once the run has ended: its last line of metrics, its `save_dtype`, and any best step.
    finished: dict[str, Any] | None = None
    # Identifies the base model of the adapter in the folder; see `base_of_adapter`.
    base: dict[str, Any] | None = None

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        with suppress(OSError, ValueError, TypeError, AttributeError):
            fields = json.loads((folder / MANIFEST_FILE).read_bytes())
            fields.pop("format_version", None)
            manifest = cls(folder, **fields)
            if not any(Path(name).is_absolute() or ".." in Path(name).parts for name in manifest.written):
                return manifest
        return None

    @classmethod
    def base_of_adapter(cls, folder: Path) -> dict[str, Any] | None:
        """Returns the `fingerprint` of the adapter's base model, and the `dtype` and `with_vision` behind it."""
        manifest = cls.read(folder)
        return manifest.base if manifest else None

    @property
    def saved_step(self) -> int | None:
        """The step of the saved model, or None if the run has not finished."""
        return self.finished.get("best_step", self.finished["last_line"]["step"]) if self.finished else None

    def write(self) -> None:
        partial = self.folder / f"{FILE_STAGING}-{MANIFEST_FILE}"
        try:
            fields = {"written": self.written, "released": self.released, "finished": self.finished, "base": self.base}
            partial.write_text(json.dumps({"format_version": _FORMAT_VERSION} | fields, indent=2))
            flush(partial)
            partial.replace(self.folder / MANIFEST_FILE)
        finally:
            partial.unlink(missing_ok=True)

    def is_ours(self, name: str) -> bool:
        return name in self.written and (self.written[name] is None or self.written[name] == self._checksum(name))

    def install(self, staging: Path, stale: Collection[str] = ()) -> None:
        """Moves in the files of `staging`, and deletes the `stale` ones. A user's file is moved to `replaced-N`."""
        new = {name: hash_file(staging / name) for name in files_in(staging)}
        flush(*(staging / name for name in new))
        names = sorted({*new, *stale})
        foreign = [name for name in names if os.path.lexists(self.folder / name) and not self.is_ours(name)]
        self._set_aside([name for name in foreign if name not in new or new[name] != self._checksum(name)])
        self.written |= dict.fromkeys(names)  # a crash from here on leaves a mix of old and new files
        self.released = [name for name in self.released if name not in names]
        self.write()
        for name in names:
            if name in new:
                _move(staging / name, self.folder / name)
                self.written[name] = new[name]
            else:
                (self.folder / name).unlink(missing_ok=True)
                del self.written[name]
        self.write()
        flush(self.folder)

    def _checksum(self, name: str) -> str:
        try:
            return hash_file(self.folder / name)
        except OSError:
            return ""

    def _set_aside(self, names: list[str]) -> None:
        if names:
            folders = (self.folder / f"replaced-{number}" for number in itertools.count(1))
            folder = next(folder for folder in folders if not os.path.lexists(folder))
            for name in names:
                _move(self.folder / name, folder / name)
            logger.warning("Moved %s to %s, to make way for this run's files.", ", ".join(names), folder)


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)
