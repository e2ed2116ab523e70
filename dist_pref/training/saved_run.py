"""Reads what a run's folder says about the run: its result, the model that it started from, and its data."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from dist_pref.data.read.values import as_list
from dist_pref.data.split import Split
from dist_pref.errors import UsageError
from dist_pref.models.load import base_fingerprint
from dist_pref.models.options import LoraOptions, ReferenceOptions
from dist_pref.training.checkpoint.folders import list_checkpoints
from dist_pref.training.checkpoint.format import is_checkpoint, read_checkpoint
from dist_pref.training.checkpoint.identity import RunIdentity
from dist_pref.training.config import Config, read_config_file
from dist_pref.training.output.directory import CONFIG_FILE
from dist_pref.training.output.manifest import Manifest
from dist_pref.training.setup.models import Models

# These keys fit the processes that trained, which need not be those that score.
LAUNCH_KEYS = (
    "backend", "sequence_parallel_size", "cpu_offload", "fsdp_shard_size", "gather_memory_gib", "deepspeed",
    "ddp_find_unused_parameters", "optim",
)  # fmt: skip
_HELD_OUT_KEYS = ("eval_dataset_name", "test_split_size", "dataset_test_split")
# The first of these that is set picks an evaluation's rows, which are then not all of the training data.
_SELECTING_KEYS = (*_HELD_OUT_KEYS, "dataset_train_split")
_TRAINING_KEYS = (*ReferenceOptions.model_fields, *LoraOptions.model_fields, "model_revision", "report_to")


def last_identity(folder: Path) -> RunIdentity | None:
    """Returns what a checkpoint, or a run's newest checkpoint, records. Returns None if there is no checkpoint."""
    with suppress(UsageError):
        return read_checkpoint([folder, *list_checkpoints(folder)][-1]).identity
    return None


def _check_scores_what_is_given(config: Config, overrides: dict[str, Any]) -> None:
    """Refuses other training data if the run's own keys would score only some of its rows, or none."""
    given = [key for key in ("dataset_name", "datasets") if overrides.get(key)]
    selecting = next(filter(config.is_changed, _SELECTING_KEYS), None)
    if given and selecting and selecting not in overrides:
        raise UsageError(
            f"{given[0]} replaces the run's training data, but the run's {selecting} picks the rows that are scored. "
            f"To score other data, give it as eval_dataset_name. If the data has only moved, give {selecting} too."
        )


class SavedRun:
    def __init__(self, path: str | Path) -> None:
        """`path` is a run's `output_dir`, a checkpoint in that folder, or its `dist_pref.yaml`."""
        path = Path(path).expanduser()
        # A user who names the file vouches for it, as for any config. A folder may have come from someone else.
        self._is_config = path.name == CONFIG_FILE
        self.folder = path.parent if self._is_config else path
        self._file = (Path(os.path.abspath(path)).parent if is_checkpoint(path) else self.folder) / CONFIG_FILE
        if not self._file.is_file():
            raise UsageError(
                f"{path} is a folder, not a config, and no run has left its {CONFIG_FILE} there."
                if path.is_dir()
                else f"There is no run in {path}; give a run's output_dir, or a checkpoint-N in it."
            )
        self._keys = read_config_file(self._file, ())

    @cached_property
    def _identity(self) -> RunIdentity | None:
        return last_identity(self.folder)

    @property
    def start(self) -> dict[str, Any]:
        """The keys that make the run's starting model the reference."""
        # A checkpoint names the export of any checkpoint that the run started from, which outlasts that checkpoint.
        keys = self._identity.config if self._identity else self._keys
        name = self._located(keys.get("model_name_or_path"))
        return {"ref_model_name_or_path": name, "ref_model_revision": keys.get("model_revision")}

    @property
    def loss_type(self) -> list[str]:
        return list(map(str, as_list(self._keys.get("loss_type") or [])))

    @property
    def is_reward(self) -> bool:
        return self._keys.get("task") == "reward"

    @property
    def dataset_columns(self) -> dict[str, str | None]:
        return dict(self._keys.get("dataset_columns") or {})

    def split(self, config: Config) -> Split | None:
        return self._identity.split(config) if self._identity else None

    def config(self, **overrides: Any) -> Config:
        """Returns a config that scores the run's result as the run's own evaluations did."""
        keys: dict[str, Any] = dict.fromkeys(_TRAINING_KEYS)
        keys |= {"model_name_or_path": str(self.folder), "output_dir": str(self._file.parent)}
        for key in ("chat_template_path", "dataset_name", "datasets", "eval_dataset_name"):
            keys[key] = self._located(self._keys.get(key))
        if "model_name_or_path" not in overrides:
            self._check_has_result()
        if not self._is_config:
            keys |= dict.fromkeys(LAUNCH_KEYS) | self._without_code(overrides)
        if isinstance(overrides.get("eval_dataset_name"), str):
            keys |= {"test_split_size": None, "dataset_test_split": None}
        config = Config.from_file(self._file, **keys | overrides)

        # A run that evaluated without naming any rows took the split `test`.
        if config.evaluates and not any(overrides.get(key) or self._keys.get(key) for key in _HELD_OUT_KEYS):
            keys["dataset_test_split"] = "test"
        if "ref_model_name_or_path" not in overrides:
            if config.may_have_reference and (own := self._keys.get("ref_model_name_or_path")):
                keys["ref_model_name_or_path"] = self._located(own)
                keys["ref_model_revision"] = self._keys.get("ref_model_revision")
            elif config.needs_reference:
                keys |= self.start
        config = Config.from_file(self._file, **keys | overrides)
        _check_scores_what_is_given(config, overrides)
        return config

    def check_reference(self, models: Models, key: str, *, is_start: bool = False) -> None:
        """Refuses a reference whose files no longer hold the run's own reference or, with `is_start`, its start."""
        identity, config, source = self._identity, models.inputs.config, models.inputs.reference
        if not (identity and models.reference) or config.dtype != identity.config["dtype"]:
            return
        if source.is_quantised or source.can_see:  # their fingerprints also depend on the device and on the data
            return
        recorded = identity.policy if is_start else identity.reference or identity.policy
        if base_fingerprint(recorded) != base_fingerprint(models.reference_fingerprint):
            raise UsageError(
                f"{source.name} is no longer the model that {self.folder} was trained against. "
                f"Give that model, or this one if you mean it, as {key}."
            )

    def _check_has_result(self) -> None:
        if (manifest := Manifest.read(self.folder)) and not manifest.finished:
            others = [f"; give a checkpoint, such as {last}" for last in list_checkpoints(self.folder)[-1:]]
            raise UsageError(f"The run in {self.folder} has not finished{''.join(others)}.")

    def _without_code(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """A run's folder must not make us run a model's code or import a loss, unless the user asks for that."""
        if "loss_type" not in overrides and ":" in (losses := " ".join(self.loss_type)):
            raise UsageError(f"{self.folder} imports its loss. To allow that, give --loss_type {losses}.")
        return {} if overrides.get("trust_remote_code") else {"trust_remote_code": None, "code_revision": None}

    def _located(self, value: Any) -> Any:
        """Makes the relative paths in a key's value start from the folder in which the run was launched."""
        if isinstance(value, list):
            return list(map(self._located, value))
        if isinstance(value, dict):
            if isinstance(value.get("path"), str):
                return value | {"path": self._located(value["path"])}
            return {name: self._located(entry) for name, entry in value.items()}
        if not isinstance(value, str):
            return value
        # Only a checkpoint records that folder. If the run has moved, the folder is usually above it.
        recorded = [Path(self._identity.working_folder)] if self._identity else []
        for place in [*recorded, Path(), *self.folder.absolute().parents]:
            if (place / value).exists():
                return value if place.absolute() == Path.cwd() else str(place / value)
        return value
