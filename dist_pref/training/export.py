"""Turns a checkpoint or a run into a model that transformers or peft opens. It needs no data, launcher or GPU."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from dist_pref.errors import UsageError
from dist_pref.hashing import hash_json
from dist_pref.host_memory import Spiller
from dist_pref.models.load import Shell, adapt, load_base_model
from dist_pref.models.merge import merged
from dist_pref.models.options import LoraOptions
from dist_pref.models.source import ModelSource, has_language_model
from dist_pref.parallel.world import World
from dist_pref.training.checkpoint.folders import explaining_writes, list_checkpoints, new_folder, publish, remove
from dist_pref.training.checkpoint.format import Checkpoint, is_checkpoint, read_checkpoint
from dist_pref.training.checkpoint.identity import RunIdentity
from dist_pref.training.config import Config, ExportOptions
from dist_pref.training.output.directory import MODEL_FILES, WEIGHT_FILES, files_matching
from dist_pref.training.output.manifest import Manifest
from dist_pref.training.output.model import TrainedModel
from dist_pref.training.output.summary import card_name, copy_summary
from dist_pref.training.setup.inputs import Inputs
from dist_pref.training.setup.models import has_base, policy_recipe

logger = logging.getLogger(__name__)

_ADAPTER_CONFIG = "adapter_config.json"
# Those that decide which tensors the trained model has. A checkpoint may not ask to run code, or to import a loss.
_KEYS_OF_THE_RUN = ("model_revision", "dtype", "save_dtype", "seed", "disable_dropout", *LoraOptions.model_fields)


def export(source: Path, options: ExportOptions) -> None:
    folder = Path(options.output_dir).expanduser()
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not empty; choose another output_dir.")
    given = source
    # Reading the run's own paths changes the working folder.
    source, options = _chosen_in(source, options), options.model_copy(update={"output_dir": str(folder.absolute())})
    with _published(folder.resolve()) as staging:
        if not is_checkpoint(source):
            _export_saved(source, staging, options)
        elif not options.merge_adapter:
            _export_checkpoint(read_checkpoint(source), staging, options)
        else:
            with tempfile.TemporaryDirectory(dir=staging.parent) as adapter:
                _export_checkpoint(read_checkpoint(source), Path(adapter), options, as_exact_adapter=True)
                _merge(Path(adapter), staging, options)
        if _has_result(given):
            # Before it takes a finished run's checkpoint, `_chosen_in` has hashed the model.
            _export_summary(given, staging, options, is_model_checked=source != given)
    logger.info("Wrote the model of %s to %s.", source, folder)


def as_model_folder(name: str, config: Config | ExportOptions) -> str:
    """A checkpoint is exported beside itself, once. An adapter that is trained on it can then name its base model."""
    if not is_checkpoint(path := Path(name)):
        step = path.name.removeprefix("checkpoint-")
        if path.exists() or not step.isdigit():
            return name
        exported = list(path.absolute().parent.glob(f"model-at-step-{step}-*"))
        if len(exported) == 1:  # it has been deleted since
            return str(exported[0])
        if others := list_checkpoints(path.parent):
            raise UsageError(f"There is no {name}; the run has {', '.join(other.name for other in others)}.")
        return name
    checkpoint = read_checkpoint(path)
    folder = path.absolute().parent / f"model-at-step-{checkpoint.progress.step}-{hash_json(checkpoint.checksums)[:8]}"
    try:
        if not folder.exists():
            with FileLock(folder.with_name(f".{folder.name}.lock")):  # every rank comes here
                if not folder.exists():
                    export(path, ExportOptions(output_dir=str(folder), save_dtype="float32", **_shared_keys(config)))
    except (OSError, UsageError) as error:
        raise UsageError(
            f"Cannot make a model of {name}: {error}\n`dist-pref export {name} --output_dir DIR` takes more settings."
        ) from error
    return str(folder)


@contextmanager
def _published(folder: Path) -> Iterator[Path]:
    staging = new_folder(folder.parent, ".export-partial")
    try:
        with explaining_writes(folder.parent):
            yield staging
            if folder.exists():  # it may be someone's working folder
                shutil.copytree(staging, folder, copy_function=shutil.move, dirs_exist_ok=True)
            else:
                publish(staging, folder)
    finally:
        remove(staging)


def _has_result(run: Path) -> bool:
    manifest = Manifest.read(run)
    return bool(files_matching(run, WEIGHT_FILES)) and (not manifest or bool(manifest.finished))


def _is_as_written(run: Path, *patterns: str) -> bool:
    manifest = Manifest.read(run)
    return manifest is not None and all(map(manifest.is_ours, files_matching(run, patterns)))


def _chosen_in(source: Path, options: ExportOptions) -> Path:
    """Of a run: its result or, if it has not finished, its newest checkpoint."""
    if is_checkpoint(source):
        return source
    if not source.is_dir():
        raise UsageError(f"There is no folder {source}; give a run's output_dir, or a checkpoint-N in it.")
    if not _has_result(source):
        if checkpoints := list_checkpoints(source):
            return checkpoints[-1]
        if files_matching(source, WEIGHT_FILES):
            raise UsageError(f"The last run in {source} did not finish, so the model there may be an earlier run's.")
        raise UsageError(
            f"{source} holds no model and no checkpoint; give a run's output_dir, or a checkpoint-N in it."
        )
    if options.save_dtype and not options.merge_adapter:  # the saved model may have been rounded
        finished = manifest.finished if (manifest := Manifest.read(source)) else None
        step = finished and finished.get("best_step", finished["last_line"]["step"])
        if not is_checkpoint(checkpoint := source / f"checkpoint-{step}"):
            raise UsageError(f"{source} has no checkpoint of its model; remove save_dtype, or name a checkpoint.")
        if not _is_as_written(source, *MODEL_FILES):
            raise UsageError(
                f"The model's files in {source} have changed since the run, and save_dtype would take the run's. "
                f"Remove save_dtype, or export {checkpoint}."
            )
        return checkpoint
    return source


def _export_saved(source: Path, staging: Path, options: ExportOptions) -> None:
    for key in ("chat_template_path", *["model_name_or_path"] * (not options.merge_adapter)):
        if getattr(options, key):
            raise UsageError(f"{key} is for a checkpoint, and {source} holds a finished model; remove it.")
    if not options.merge_adapter:
        _copy_model(source, staging)
        return
    if not (source / _ADAPTER_CONFIG).exists():
        raise UsageError(f"{source} holds a whole model, with no adapter to merge; remove merge_adapter.")
    with tempfile.TemporaryDirectory(dir=staging.parent) as folder:
        _copy_model(source, adapter := Path(folder))
        if base := options.model_name_or_path:
            moved = {"base_model_name_or_path": as_model_folder(base, options), "revision": None}
            (adapter / _ADAPTER_CONFIG).write_text(
                json.dumps(json.loads((source / _ADAPTER_CONFIG).read_bytes()) | moved)
            )
        if trained_on := Manifest.base_of_adapter(source):
            inputs = _inputs(options, model_name_or_path=str(adapter))
            if not has_base(str(adapter), inputs.config, **trained_on):
                raise _other_model(inputs.policy.base.name)
        _merge(adapter, staging, options)


def _export_summary(run: Path, staging: Path, options: ExportOptions, *, is_model_checked: bool) -> None:
    """An edited card may not be meant for publishing, and its figures are not those of edited weights."""
    if not (card := run / card_name(run)).exists():
        return
    if _is_as_written(run, card.name) and (is_model_checked or _is_as_written(run, _ADAPTER_CONFIG, *WEIGHT_FILES)):
        copy_summary(run, staging, is_merged=options.merge_adapter)
    else:
        logger.warning("Left %s behind: only a run's own card, of its unchanged model, is exported.", card)


def _other_model(name: str) -> UsageError:
    return UsageError(f"{name} is not the model that the run started from; give that one as model_name_or_path.")


def _copy_model(source: Path, staging: Path) -> None:
    for name in files_matching(source, MODEL_FILES):
        (copy := staging / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, copy)


def _shared_keys(options: Config | ExportOptions) -> dict[str, Any]:
    return options.model_dump(include={"trust_remote_code", "code_revision", "host_memory_gib"}, exclude_defaults=True)


def _inputs(options: ExportOptions, **keys: object) -> Inputs:
    return Inputs(
        Config(output_dir=options.output_dir, use_cpu=True, reference_free=True, **_shared_keys(options), **keys)
    )


def _merge(adapter: Path, staging: Path, options: ExportOptions) -> None:
    inputs = _inputs(options, model_name_or_path=str(adapter), save_dtype=options.save_dtype)
    source = inputs.policy
    inputs.use_any_processor()
    model = merged(source, inputs.config.spiller())
    shell = Shell(model, model, None, source.unloaded_tensors(model) if source.can_see else {})
    TrainedModel(shell, {}, inputs).write(staging)
    del model, shell
    ModelSource(str(staging), inputs.config).load(torch.device("cpu"))  # it refuses files that lack a tensor


def _export_checkpoint(
    checkpoint: Checkpoint, staging: Path, options: ExportOptions, *, as_exact_adapter: bool = False
) -> None:
    identity = checkpoint.identity
    run, defaults = identity.config, Config.model_fields
    keys = {key: run[key] for key in _KEYS_OF_THE_RUN if run.get(key, defaults[key].default) != defaults[key].default}
    if options.save_dtype or as_exact_adapter:
        keys["save_dtype"] = None if as_exact_adapter else options.save_dtype
    if base := options.model_name_or_path:
        keys.pop("model_revision", None)
    base = os.path.abspath(base) if base and os.path.isdir(base) else base or run["model_name_or_path"]
    template, own_tokenizer = options.chat_template_path, checkpoint.tokenizer_folder
    keys["chat_template_path"] = (
        os.path.abspath(template) if template else None if own_tokenizer else run["chat_template_path"]
    )
    weights, staging = checkpoint.weights(Spiller(options.host_memory_gib, options.output_dir)), staging.absolute()
    with chdir(_working_folder(checkpoint)):
        model = _as_loaded_by_the_run(base, keys, identity, weights, options)
        if as_exact_adapter and not model.is_adapter:
            raise UsageError(
                f"{checkpoint.folder} holds a whole model, with no adapter to merge; remove merge_adapter."
            )
        model.write(staging)
    if own_tokenizer:
        shutil.copytree(
            own_tokenizer,
            staging,
            ignore=shutil.ignore_patterns(*["chat_template.*"] * bool(template)),
            dirs_exist_ok=True,
        )


def _as_loaded_by_the_run(
    base: str, keys: dict[str, Any], identity: RunIdentity, weights: dict[str, Tensor], options: ExportOptions
) -> TrainedModel:
    """The model that the run started from gives all that a checkpoint lacks: config, tokenizer and frozen weights."""
    try:
        inputs = _inputs(options, model_name_or_path=as_model_folder(base, options), **keys)
    except UsageError as error:
        raise UsageError(
            f"{error}\nIf the model that the run started from has moved, give model_name_or_path."
        ) from error
    source, world = inputs.policy, World.alone(on_gpu=False)
    source.with_vision |= source.can_see and has_language_model(weights)
    source.keeps_towers = source.with_vision and not identity.sets_towers_aside
    inputs.use_any_processor()
    recipe = replace(policy_recipe(inputs.config, inputs, is_trained=True), with_frozen_copy=False)
    loaded = adapt(load_base_model(recipe, world), recipe, world)
    # A run that quantised its weights knows them only in 4 bits, which differ from one device to another.
    if loaded.fingerprint != identity.policy and not identity.config["load_in_4bit"]:
        raise _other_model(base)
    assert loaded.shell
    return TrainedModel.of_checkpoint(loaded.shell, weights, inputs)


def _working_folder(checkpoint: Checkpoint) -> Path:
    """Where the run's relative paths start. Format 2 does not say, but it is usually above the checkpoint."""
    places = [Path(checkpoint.identity.working_folder), Path(), *checkpoint.folder.absolute().parents]
    model = checkpoint.identity.config["model_name_or_path"]
    return next(filter(Path.is_dir, [*(place for place in places if (place / model).is_dir()), *places]))
