"""Opens a file, folder or hub dataset, and gives its rows as dictionaries."""

import glob
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets
from datasets.exceptions import DatasetsError

from dist_pref.data.text_files import ROW_AS_JSON, SUFFIXES, read_text_files, suffix_of
from dist_pref.errors import UsageError

logger = logging.getLogger(__name__)

_SUFFIXES = (*SUFFIXES, ".parquet")
_ROWS_THAT_NAME_COLUMNS = 1000


def load_rows(name: str, subset: str | None, split: str | None) -> datasets.Dataset:
    """The rows of `split`. Without one: those of the only split there is, or else of `test`."""
    try:
        splits = _open(name, subset)
        if split is None:
            split = next(iter(splits)) if len(splits) == 1 else "test"
        return _select(splits, split, name)
    except UsageError:
        raise
    except (DatasetsError, OSError, ValueError, TypeError) as error:
        cause = str(error.__cause__ or error)
        if not Path(name).exists():
            cause = f"there is no such file or folder, and as a hub dataset: {cause}"
        raise UsageError(f"Cannot read {name}: {cause}") from error


def columns_of(rows: datasets.Dataset) -> list[str]:
    if rows.column_names != [ROW_AS_JSON]:
        return rows.column_names
    return list({column: None for text in rows[:_ROWS_THAT_NAME_COLUMNS][ROW_AS_JSON] for column in json.loads(text)})


def as_written(row: Mapping[str, Any]) -> dict[str, Any]:
    if ROW_AS_JSON in row:
        return json.loads(row[ROW_AS_JSON])
    return {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _open(name: str, subset: str | None) -> dict[str, datasets.Dataset]:
    path, suffix = Path(name), suffix_of(name)
    is_saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
    if subset is not None and (path.is_file() or is_saved):
        raise UsageError(f"{name} has no subsets; remove dataset_config.")
    if is_saved:
        saved = datasets.load_from_disk(name)
        return saved if isinstance(saved, dict) else {"train": saved}
    if path.is_file():
        if suffix not in _SUFFIXES:
            raise UsageError(f"Cannot tell what kind of file {name} is; name it {', '.join(_SUFFIXES)}.")
        if suffix == ".parquet":
            return datasets.load_dataset("parquet", data_files=glob.escape(name))
        return {"train": read_text_files([name])}
    if path.is_dir():
        files = datasets.load_dataset_builder(name, subset).config.data_files
        for split, names in files.items():
            logger.info("%s: the split %s is %s.", name, split, ", ".join(Path(file).name for file in names))
        if all(suffix_of(file) in SUFFIXES for names in files.values() for file in names):
            return {str(split): read_text_files(list(names)) for split, names in files.items()}
    elif suffix in _SUFFIXES:
        raise UsageError(f"There is no file {path.absolute()}.")
    return datasets.load_dataset(name, subset)


def _select(splits: dict[str, datasets.Dataset], split: str, name: str) -> datasets.Dataset:
    if split.partition("[")[0] not in splits:
        raise UsageError(
            f"{name} has no split {split!r}, only: {', '.join(splits)}. Choose with dataset_train_split and "
            "dataset_test_split (slices such as train[:90%] work), or give eval_dataset_name."
        )
    parts = datasets.ReadInstruction.from_spec(split).to_absolute({key: len(rows) for key, rows in splits.items()})
    ranges = [(splits[part.splitname], range(len(splits[part.splitname]))[part.from_ : part.to]) for part in parts]
    if not any(indices for _, indices in ranges):
        raise UsageError(f"{name} has no rows in {split}; widen the slice.")
    return datasets.concatenate_datasets([rows.select(indices) for rows, indices in ranges if indices])
