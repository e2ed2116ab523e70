"""Assigns a folder's files to splits, as `datasets` does, and refuses a folder if some data would be missed."""

import itertools
import logging
import os
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import datasets
from datasets.exceptions import DataFilesNotFoundError
from huggingface_hub import metadata_load

from dist_pref.data.read.columns import Columns
from dist_pref.data.read.files import SUFFIXES, File, suffix_of
from dist_pref.errors import UsageError

logger = logging.getLogger(__name__)

_RUN_MARK = "dist_pref.yaml"
_ADVICE = (
    "Name one file as dataset_name, list the files under datasets, or give them one lower-case extension and names "
    "that show their split, such as train-1.jsonl."
)


def files_by_split(folder: Path, subset: str | None, columns: Columns, output_dir: Path) -> dict[str, list[File]]:
    """Returns each split's files, or an empty dict if only `datasets` can read the folder."""
    if folder.resolve() == output_dir.resolve():
        raise UsageError(
            "it is also output_dir, whose files would be read as data; name a file, or another output_dir."
        )
    files, holds_run = _files_outside_runs(folder, output_dir)
    with tempfile.TemporaryDirectory() as scratch:
        # `datasets` cannot be told to skip a run's folder, so it is given a folder of links to the other files.
        root = Path(scratch, folder.resolve().name) if holds_run else folder
        if holds_run:
            for file in files:
                (root / file).parent.mkdir(parents=True, exist_ok=True)
                (root / file).symlink_to((folder / file).absolute())
        try:
            config = datasets.load_dataset_builder(str(root), subset).config
        except DataFilesNotFoundError:
            raise UsageError(f"no file in it can be given to a split. {_ADVICE}") from None
        splits = {
            str(split): [Path(os.path.relpath(name, root.resolve())) for name in names]
            for split, names in config.data_files.items()
        }
    for split, names in splits.items():
        logger.info("%s: the split %s is %s.", folder, split, ", ".join(map(str, names)))
    taken, readme = {name for names in splits.values() for name in names}, folder / "README.md"
    is_declared = readme.is_file() and "configs" in (metadata_load(readme) or {})  # its author chose the files
    others = [] if is_declared else [file for file in files if file not in taken]
    if left_out := [str(file) for file in others if _holds_data(folder / file, columns)]:
        raise UsageError(f"no split would have {', '.join(left_out)}. {_ADVICE}")
    # A README can ask for only some of a Parquet file's rows or columns.
    is_narrowed = any(getattr(config, key, None) is not None for key in ("filters", "columns"))
    if not is_narrowed and all(suffix_of(name.name) in SUFFIXES for name in taken):
        return {split: [File(str(folder.absolute() / name)) for name in names] for split, names in splits.items()}
    if holds_run:
        raise UsageError("it holds a run's output_dir, which would be read as data; move that out of it.")
    return {}


def _files_outside_runs(folder: Path, output_dir: Path) -> tuple[list[Path], bool]:
    """The files that are not hidden, relative to `folder`, and whether a run's folder was skipped."""
    files, holds_run = [], False
    for parent, folders, names in os.walk(folder):
        inner = [Path(parent, name) for name in folders if not name.startswith((".", "__"))]
        runs = [each for each in inner if each.resolve() == output_dir.resolve() or (each / _RUN_MARK).exists()]
        folders[:] = sorted(each.name for each in inner if each not in runs)
        holds_run |= bool(runs)
        files += [Path(parent, name).relative_to(folder) for name in sorted(names) if not name.startswith(".")]
    return files, holds_run


def _holds_data(file: Path, columns: Columns) -> bool:
    """Judges by the file's name. Only a JSON file is opened, since it may hold just statistics or settings."""
    if file.suffix.lower() != ".json":
        return any(suffix.lower() in (*SUFFIXES, ".arrow") for suffix in file.suffixes[-2:])
    with suppress(UsageError), closing(File(str(file)).rows(columns.is_read)) as rows:
        first = [row for _, row in itertools.islice(rows, 2)]
        return len(first) > 1 or any(isinstance(row, dict) and any(map(columns.is_read, row)) for row in first)
    return True
