"""Finds the starting model's name on the hub, its licence and its earlier training runs, for the result's card."""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from dist_pref.errors import UsageError
from dist_pref.models.files import ModelFiles, NoHub, NotFetched
from dist_pref.models.folder import ADAPTER_CONFIG, CONFIG
from dist_pref.models.source import ModelSource
from dist_pref.training.checkpoint.folders import checkpoint_folder, list_exports
from dist_pref.training.checkpoint.format import is_checkpoint, read_checkpoint
from dist_pref.training.config import Config
from dist_pref.training.output.directory import CONFIG_FILE
from dist_pref.training.output.manifest import Manifest
from dist_pref.training.output.public import is_hub_name
from dist_pref.training.output.summary import README, RECORD_KEY, Lineage, Round, card_name

logger = logging.getLogger(__name__)

# Other people write model cards, and a faulty one must not end a run. `ValueError` also covers `UsageError`.
_UNREADABLE = (OSError, ValueError, TypeError, KeyError, RecursionError, yaml.YAMLError)


def read_lineage(source: ModelSource, config: Config) -> Lineage:
    lineage = _lineage_of(source.name, config.model_revision, seen=())
    if source.base is source:
        return lineage
    of_base = _lineage_of(source.base.name, source.adapter.revision if source.adapter else None, seen=())
    return Lineage(
        base_model=of_base.base_model or lineage.base_model,
        licence=lineage.licence or of_base.licence,
        rounds=lineage.rounds or of_base.rounds,
    )


def _lineage_of(name: str, revision: str | None, seen: tuple[str, ...]) -> Lineage:
    """Reads the earlier runs from our own card. Without a card, as in a checkpoint, follows each run's config back."""
    is_local = os.path.isdir(name)
    if name in seen or not (is_local or _is_on_hub(name, revision)):
        return Lineage()
    lineage, metadata = Lineage(), _card_metadata(name, revision, README)
    if is_local:  # if the user has their own README, our card has another name
        metadata = _card_metadata(name, None, card_name(Path(name))) | metadata
    with suppress(*_UNREADABLE):
        if record := metadata.get(RECORD_KEY):
            lineage = Lineage(rounds=record["rounds"], base_model=record.get("base_model"))
        elif is_local and (run := _run_behind(Path(name))):
            settings, steps, working_folder = run
            before = settings["model_name_or_path"]
            if (working_folder / before).is_dir():
                before = os.path.abspath(working_folder / before)
            lineage = _lineage_of(before, settings["model_revision"], (*seen, name))
            lineage.rounds.append(Round.of(settings, steps))
    lineage.licence = _licence(metadata) or lineage.licence
    if not is_local:
        lineage.base_model = name
    return lineage


def _run_behind(folder: Path) -> tuple[dict[str, Any], int, Path] | None:
    """Returns the config, the step and the working folder of the run that made this checkpoint or model."""
    exported_step = list_exports(folder.parent).get(folder)
    if is_checkpoint(own := checkpoint_folder(folder.parent, exported_step) if exported_step else folder):
        checkpoint = read_checkpoint(own)
        if exported_step and checkpoint.export_name != folder.name:  # a later run has replaced the checkpoint
            return None
        return checkpoint.identity.config, checkpoint.progress.step, Path(checkpoint.identity.working_folder)
    if (manifest := Manifest.read(folder)) and (steps := manifest.saved_step) is not None:
        return yaml.safe_load((folder / CONFIG_FILE).read_bytes()), steps, Path()
    return None


def _is_on_hub(name: str, revision: str | None) -> bool:
    """Asks the hub, since a deleted folder or the class name of a model built in memory can look like a hub name."""
    with suppress(UsageError):
        return is_hub_name(name) and any(map(ModelFiles(name, revision).has_file, (CONFIG, ADAPTER_CONFIG)))
    return False


def _card_metadata(name: str, revision: str | None, file: str) -> dict[str, Any]:
    try:
        return (metadata_load(path) or {}) if (path := ModelFiles(name, revision).path_of(file)) else {}
    except NoHub:  # a node without a network must still train on a cached model
        logger.warning("The card of %s is not in the cache, so the result's lacks its licence and its rounds.", name)
    except NotFetched:
        raise
    except _UNREADABLE:
        pass
    return {}


def _licence(metadata: dict[str, Any]) -> dict[str, Any]:
    """Returns the licence's keys. Local paths are dropped: the hub takes only a URL or a file of the repository."""
    licence = {}
    for key in ("license", "license_name", "license_link"):
        value = metadata.get(key)
        values = value if isinstance(value, list) else [value]
        if all(isinstance(each, str) and re.fullmatch(r"https?://\S+|[^/\n]+", each) for each in values):
            licence[key] = value
    return licence if licence.get("license") else {}
