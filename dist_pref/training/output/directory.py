"""Rank 0's work in `output_dir`: it refuses to overwrite the user's files, and writes the config and the result."""

import fcntl
import filecmp
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

import yaml

from dist_pref.common.log import json_line
from dist_pref.errors import UsageError, as_usage_error
from dist_pref.models.folder import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_FILES,
    files_matching,
    side_files,
)
from dist_pref.models.in_memory import InMemorySource, files_of
from dist_pref.models.load import base_fingerprint
from dist_pref.models.source import PROCESSOR_FILES
from dist_pref.models.stored import DTYPES_FILE
from dist_pref.training import upgrade
from dist_pref.training.checkpoint.disk_space import check_space
from dist_pref.training.checkpoint.folders import (
    checkpoint_folder,
    discard,
    explaining_writes,
    leftovers,
    list_checkpoints,
    opened,
    publish,
    remove_leftovers,
    staging_in,
    step_of,
    supersede_exports,
)
from dist_pref.training.checkpoint.format import Checkpoint
from dist_pref.training.checkpoint.keeper import result_step
from dist_pref.training.config import Config
from dist_pref.training.output.history import METRICS_FILE, History, Record, read_records
from dist_pref.training.output.manifest import Manifest
from dist_pref.training.output.model import TrainedModel
from dist_pref.training.output.reporting import SAMPLES_FILE
from dist_pref.training.output.summary import CURVES_FILE, Lineage, card_name, write_summary
from dist_pref.training.setup.data import DataSummary
from dist_pref.training.setup.models import Models
from dist_pref.training.setup.sources import Sources

logger = logging.getLogger(__name__)

CONFIG_FILE = "dist_pref.yaml"
WEIGHT_FILES = (
    "model.safetensors", "model-[0-9]*-of-*[0-9].safetensors", "model.safetensors.index.json",
    "adapter_model.safetensors",
)  # fmt: skip
_PICKLED_WEIGHT_FILES = ("pytorch_model*.bin", "pytorch_model.bin.index.json", "adapter_model.bin")
# Every file that transformers or peft reads from a model's folder. One left by an earlier model would be loaded too.
MODEL_FILES = (
    *WEIGHT_FILES, *_PICKLED_WEIGHT_FILES, CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG,
    *TOKENIZER_FILES, *PROCESSOR_FILES, "audio_tokenizer_config.json", DTYPES_FILE,
)  # fmt: skip


@contextmanager
def holding_output_dir(config: Config) -> Iterator[None]:
    """Locks `output_dir` against other runs. The system releases the lock when the process ends, even by a kill."""
    folder = Path(config.output_dir)
    with ExitStack() as stack:
        with as_usage_error("Cannot write to output_dir"):
            is_new = not folder.exists()
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            descriptor = stack.enter_context(opened(folder))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another run is writing to {folder}. Stop it, or choose another output_dir.") from None
        except OSError:  # some network file systems have no locks
            pass
        try:
            yield
        finally:
            if is_new:
                with suppress(OSError):  # this succeeds only if the run was refused before it wrote anything
                    folder.rmdir()


class OutputDir:
    def __init__(self, config: Config, sources: Sources, checkpoint: Checkpoint | None, history: History) -> None:
        self._config, self._sources, self._folder = config, sources, Path(config.output_dir)
        self._checkpoint, self._history = checkpoint, history
        self._trains_adapter = sources.trains_adapter(config)

    def check(self) -> None:
        """Refuses a folder in which the run would destroy something. Called before the data is read."""
        folder, may_overwrite = self._folder, self._config.overwrite_output_dir
        lost = {checkpoint.resolve() for checkpoint in self._superseded}
        read = [Path(source).resolve() for source in self._sources.model_names(self._config)]
        if any(source == folder.resolve() or lost & {source, *source.parents} for source in read):
            raise UsageError(
                "output_dir holds a model that this run reads, which would be lost; choose another output_dir."
            )
        if may_overwrite:
            return
        if self._kept:
            if lost:
                raise UsageError(
                    f"{folder} holds checkpoints later than {self._kept[-1].name}. Choose another output_dir, "
                    "or set overwrite_output_dir to delete them."
                )
            return
        if lost:
            raise UsageError(
                f"{folder} already holds a run's checkpoints. Set resume_from_checkpoint: true to go on with it, "
                "choose another output_dir, or set overwrite_output_dir."
            )
        if self._present([*WEIGHT_FILES, *_PICKLED_WEIGHT_FILES]):
            raise UsageError(f"{folder} already holds a model. Choose another output_dir, or set overwrite_output_dir.")
        self._refuse_to_replace([*self._model_files(), *self._reports(), *self._logs, CONFIG_FILE])

    def check_resume(self, total_steps: int) -> dict[str, float] | None:
        """Returns the last line of metrics if the folder holds this run's result already."""
        if not (self._checkpoint and self._kept):
            return None
        finished, weights = self._manifest.finished, self._present(WEIGHT_FILES)
        lost = self._lost_best
        holds_lost_best = bool(lost and finished and finished.get("best_step") == lost)
        # A caller's model gets the result from the best step's checkpoint, so the saved model is not enough for it.
        has_best = holds_lost_best and not isinstance(self._sources.policy, InMemorySource)
        if (
            finished
            and finished["last_line"]["step"] == self._checkpoint.progress.step == total_steps
            and finished["save_dtype"] == self._config.save_dtype
            and (has_best or finished.get("best_step") == result_step(self._history, self._config))
            and weights
            and all(name in weights for name in self._manifest.written if name.endswith(".safetensors"))
        ):
            remove_leftovers(self._folder)
            return finished["last_line"]
        if not self._config.overwrite_output_dir:
            if holds_lost_best and weights:
                raise UsageError(
                    f"{self._folder} holds the model of step {lost}, the best so far, whose checkpoint is gone. "
                    "A worse one could replace it; choose another output_dir, or set overwrite_output_dir."
                )
            self._refuse_to_replace(self._model_files())
        return None

    def check_space(self, checkpoint_bytes: int, model_bytes: int, saves: int) -> None:
        freed = [*self._superseded, *leftovers(self._folder)]
        check_space(self._config, checkpoint_bytes, model_bytes, saves, self._kept, freed)

    def prepare(self) -> None:
        """Deletes what the run replaces, and writes its config and logs. Called only once the models have loaded."""
        manifest = self._manifest
        with explaining_writes(self._folder):
            remove_leftovers(self._folder)
            supersede_exports(self._folder, self._checkpoint.progress.step if self._checkpoint and self._kept else -1)
            for checkpoint in self._superseded:
                discard(checkpoint)
        self._take_best_along()
        manifest.finished = None
        if self._config.overwrite_output_dir:  # record the permission, so that a later resume has it too
            manifest.written |= dict.fromkeys(self._present(WEIGHT_FILES))
            manifest.released = self._model_files() + self._reports()
        with staging_in(self._folder) as staging:
            resolved = yaml.safe_dump(self._config.resolved(), allow_unicode=True)
            (staging / CONFIG_FILE).write_text(resolved, encoding="utf-8")
            (staging / METRICS_FILE).write_text(self._history.text)
            if SAMPLES_FILE in self._logs:
                (staging / SAMPLES_FILE).write_text(self._earlier_samples(), encoding="utf-8")
            manifest.install(staging)
            manifest.written |= dict.fromkeys(self._logs)  # no checksums, since the logs will grow
            manifest.write()

    def save_model(self, model: TrainedModel, models: Models) -> None:
        """An earlier model in the folder stays whole until the new one is written."""
        manifest, policy = self._manifest, models.inputs.policy
        with staging_in(self._folder) as staging:
            model.write(staging)
            manifest.base = None
            if self._trains_adapter and not policy.is_quantised:  # to detect a base model that changes
                loading = {"dtype": self._config.dtype, "with_vision": policy.with_vision}
                manifest.base = {"fingerprint": base_fingerprint(models.fingerprint), **loading}
            stale = {*self._model_files(), *self._reports()}
            others = manifest.written.keys() - stale - {*self._logs, CONFIG_FILE}
            if self._kept:  # the run may have sampled before it was resumed
                others.discard(SAMPLES_FILE)
            manifest.install(staging, stale | set(filter(manifest.is_ours, others)))
        logger.info("Saved the %s to %s.", "adapter" if self._trains_adapter else "model", self._folder)

    def save_unfinished_model(self, model: TrainedModel, step: int) -> Path:
        """Saves the model to a folder of its own, so that it is never taken for the result. Returns that folder."""
        folder = self._folder / f"model-at-step-{step}"
        with staging_in(self._folder) as staging:
            model.write(staging)
            if os.path.lexists(folder):
                discard(folder)
            publish(staging, folder)
        return folder

    def finish(self, models: Models, data: DataSummary, lineage: Lineage) -> Record:
        """Writes the curves and the card, and marks the run as finished. Returns the last line of metrics."""
        history, manifest, best_step = self._history, self._manifest, result_step(self._history, self._config)
        try:
            with staging_in(self._folder) as staging:
                write_summary(staging, models, history, best_step, data, lineage)
                manifest.install(staging)
        except Exception as error:
            logger.warning("The model is saved, but its curves and card are not: %s", error)
        with staging_in(self._folder) as staging:
            (staging / METRICS_FILE).write_text(history.text)
            manifest.finished = {"last_line": history.records[-1], "save_dtype": self._config.save_dtype}
            if best_step:
                manifest.finished["best_step"] = best_step
            manifest.install(staging)
        return history.records[-1]

    def _take_best_along(self) -> None:
        """If the run was resumed from another folder, copies its best checkpoint so far into this one."""
        if not (self._checkpoint and self._config.tracks_best):
            return
        if lost := self._lost_best:
            logger.warning("Step %d is the best so far, but its checkpoint is gone, so it cannot be the result.", lost)
        best = self._history.best(self._earlier_checkpoints.__contains__)
        if best and not (folder := checkpoint_folder(self._folder, best["step"])).exists():
            with staging_in(self._folder) as staging:
                publish(shutil.copytree(self._earlier_checkpoints[best["step"]], staging / folder.name), folder)

    @cached_property
    def _earlier_checkpoints(self) -> dict[int, Path]:
        """The resumed checkpoint and the others in its folder, by step."""
        assert self._checkpoint
        beside = {step_of(folder): folder for folder in list_checkpoints(self._checkpoint.folder.parent)}
        return beside | {self._checkpoint.progress.step: self._checkpoint.folder}

    @property
    def _lost_best(self) -> int | None:
        """The best step before the resume, if that step's checkpoint is gone. Otherwise None."""
        if not (self._checkpoint and self._config.load_best_model_at_end):
            return None
        best = self._history.best()
        return best["step"] if best and best["step"] not in self._earlier_checkpoints else None

    @property
    def _logs(self) -> list[str]:
        return [METRICS_FILE, SAMPLES_FILE] if self._config.num_eval_samples else [METRICS_FILE]

    def _earlier_samples(self) -> str:
        """Returns the lines of samples up to the checkpoint, without those of an evaluation that will be repeated."""
        if not (checkpoint := self._checkpoint):
            return ""
        last_step = checkpoint.progress.step - bool(checkpoint.progress.step_metrics)
        samples = read_records(checkpoint.folder.parent / SAMPLES_FILE)
        return "".join(json_line(sample) + "\n" for sample in samples if sample["step"] <= last_step)

    @cached_property
    def _kept(self) -> list[Path]:
        """The resumed checkpoint and the earlier ones, if they are in this folder. The run keeps these."""
        checkpoints, resumed = list_checkpoints(self._folder), self._checkpoint and self._checkpoint.folder.resolve()
        own = [index for index, checkpoint in enumerate(checkpoints) if checkpoint.resolve() == resumed]
        return checkpoints[: own[-1] + 1] if own else []

    @property
    def _superseded(self) -> list[Path]:
        return [checkpoint for checkpoint in list_checkpoints(self._folder) if checkpoint not in self._kept]

    @cached_property
    def _manifest(self) -> Manifest:
        folder, checkpoint = self._folder, self._checkpoint
        if manifest := Manifest.read(folder):
            return manifest
        manifest = Manifest(folder, dict.fromkeys(upgrade.files_written_without_manifest(folder)))
        if checkpoint and self._kept:  # the model's files may have been edited, so they are set aside, not refused
            manifest.released, save_dtype = self._model_files(), checkpoint.identity.config["save_dtype"]
            written, manifest.finished = upgrade.result_without_manifest(
                folder, self._present(WEIGHT_FILES), checkpoint.folder, self._history.text, save_dtype
            )
            manifest.written |= dict.fromkeys(written)
        return manifest

    def _present(self, patterns: Iterable[str]) -> list[str]:
        return files_matching(self._folder, patterns)

    def _model_files(self) -> list[str]:
        """Returns the files that the result would replace, or that loaders would wrongly take as part of it."""
        known = self._present([*MODEL_FILES, *self._sources.tokenizer.vocab_files_names.values()])
        return sorted({*known, *self._in_the_way})

    @cached_property
    def _in_the_way(self) -> list[str]:
        """The files here that the result would replace with other contents from the source, such as LICENSE."""
        carried = side_files(files_of(self._sources.policy), for_adapter=self._trains_adapter)
        present = filter(lambda name: (self._folder / name).is_file(), carried)
        return [name for name in present if not filecmp.cmp(self._folder / name, carried[name], shallow=False)]

    def _reports(self) -> list[str]:
        return self._present([CURVES_FILE, card_name(self._folder)])

    def _refuse_to_replace(self, names: Iterable[str]) -> None:
        manifest, template = self._manifest, self._config.chat_template_path
        foreign = [
            name
            for name in self._present(names)
            if name not in manifest.released
            and not (template and Path(template).resolve() == (self._folder / name).resolve())  # saved unchanged
            and not manifest.is_ours(name)
        ]
        if foreign:
            raise UsageError(
                f"{self._folder} holds files that you have added or edited, and that the run would replace: "
                f"{', '.join(foreign)}. Move them away, choose another output_dir, or set overwrite_output_dir."
            )
