"""Opens a file, folder or hub dataset with `datasets`."""

import glob
from pathlib import Path
from typing import Any

import datasets
import pandas
from datasets.exceptions import DatasetsError
from datasets.packaged_modules.csv.csv import CsvConfig

from dist_pref.errors import UsageError

_BUILDERS = {".json": "json", ".jsonl": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}


def load_rows(name: str, subset: str | None, split: str | None) -> datasets.Dataset:
    """The rows of `split`. Without one: those of the only split there is, or else of `test`."""
    try:
        splits = _open(name, subset)
        if split is None:
            split = next(iter(splits)) if len(splits) == 1 else "test"
        return _select(splits, split, name)
    except UsageError:
        raise
    except (DatasetsError, OSError, ValueError, TypeError, StopIteration) as error:
        cause = str(error.__cause__ or error) or "it holds no rows"
        if not Path(name).exists():
            cause = f"there is no such file or folder, and as a hub dataset: {cause}"
        raise UsageError(f"Cannot read {name}: {cause}") from error


def _open(name: str, subset: str | None) -> dict[str, datasets.Dataset]:
    path = Path(name)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    is_saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
    if subset is not None and (path.is_file() or is_saved):
        raise UsageError(f"{name} has no subsets; remove dataset_config.")
    if is_saved:
        saved = datasets.load_from_disk(name)
        return saved if isinstance(saved, dict) else {"train": saved}
    if path.is_file():
        if suffix not in _BUILDERS:
            raise UsageError(f"Cannot tell what kind of file {name} is; name it {', '.join(_BUILDERS)}.")
        as_text = _csv_as_text(name, "\t" if suffix == ".tsv" else ",") if _BUILDERS[suffix] == "csv" else {}
        return datasets.load_dataset(_BUILDERS[suffix], data_files=glob.escape(name), **as_text)
    if suffix in _BUILDERS and not path.exists():
        raise UsageError(f"There is no file {path.absolute()}.")

    builder = datasets.load_dataset_builder(name, subset)
    as_text = {}
    if isinstance(builder.config, CsvConfig):
        as_text = _csv_as_text(next(iter(builder.config.data_files.values()))[0], builder.config.sep)
    return datasets.load_dataset(name, subset, **as_text)


def _csv_as_text(file: str, separator: str) -> dict[str, Any]:
    """Reader arguments under which answers such as 007 and NA stay what they are."""
    columns = pandas.read_csv(file, sep=separator, nrows=0).columns
    features = datasets.Features({column: datasets.Value("string") for column in columns})
    return {"sep": separator, "features": features, "na_filter": False}


def _select(splits: dict[str, datasets.Dataset], split: str, name: str) -> datasets.Dataset:
    if split.partition("[")[0] not in splits:
        raise UsageError(
            f"{name} has no split {split!r}, only: {', '.join(splits)}. Choose with dataset_train_split and "
            "dataset_test_split (slices such as train[:90%] work), or give eval_dataset_name."
        )
    parts = datasets.ReadInstruction.from_spec(split).to_absolute({key: len(rows) for key, rows in splits.items()})
    return datasets.concatenate_datasets(
        [splits[part.splitname].select(range(len(splits[part.splitname]))[part.from_ : part.to]) for part in parts]
    )
