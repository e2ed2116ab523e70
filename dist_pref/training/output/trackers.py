"""Sends a run's settings and metrics to accelerate's trackers. Once a tracker has started, its errors are warnings."""

import json
import logging
import os
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker
from accelerate.utils import patch_environment

from dist_pref.errors import as_usage_error
from dist_pref.training.config import Config

logger = logging.getLogger(__name__)

_DEFAULT_PROJECT = "dist_pref"

# A prompt and its generated completion, with where the prompt comes from.
Sample = dict[str, Any]


class Trackers:
    def __init__(self) -> None:
        self._started: dict[str, GeneralTracker] = {}
        self._failing: set[str] = set()

    def start(self, config: Config) -> None:
        """Only rank 0 calls it."""
        settings = {
            key: value if isinstance(value, int | float | str) else json.dumps(value, default=str)
            for key, value in config.model_dump().items()
        }
        for name in config.trackers:
            # Trackers ask `PartialState` for their rank. Without these variables, it refuses several RTX 40 cards.
            with patch_environment(NCCL_P2P_DISABLE=1, NCCL_IB_DISABLE=1):
                PartialState()
            with as_usage_error(f"Cannot start {name}", Exception, fix="Mend that, or remove it from report_to."):
                (tracker := _make(name, config)).start()
            self._started[name] = tracker
            with self._forgiving(name):
                tracker.store_init_configuration(settings)

    def log(self, record: Mapping[str, float], step: int) -> None:
        for name, tracker in self._started.items():
            with self._forgiving(name):
                tracker.log(dict(record), step=step)

    def log_samples(self, samples: list[Sample], step: int) -> None:
        rows = [[sample["prompt"], sample["completion"]] for sample in samples]
        # Indented, so that trackers which read Markdown show it as it is.
        text = textwrap.indent("\n\n".join(f"{prompt}\n=> {completion}" for prompt, completion in rows), " " * 4)
        for name, tracker in self._started.items():
            with self._forgiving(name):
                if hasattr(tracker, "log_table"):
                    tracker.log_table("eval_samples", ["prompt", "completion"], rows, step=step)
                elif name == "mlflow":
                    import mlflow

                    mlflow.log_text(text, f"eval_samples/step-{step}.txt")
                else:
                    tracker.log({"eval_samples": text}, step=step)

    def close(self) -> None:
        for name, tracker in self._started.items():
            with self._forgiving(name):
                tracker.finish()

    @contextmanager
    def _forgiving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name not in self._failing:
                logger.warning("%s has failed, and misses metrics until it recovers: %r", name, error)
            self._failing.add(name)
        else:
            self._failing.discard(name)


def _make(name: str, config: Config) -> GeneralTracker:
    """Most of accelerate's trackers call their first argument `run_name`, but use it as the project."""
    kind, run_name = LOGGER_TYPE_TO_CLASS[name], config.run_name or Path(config.output_dir).resolve().name

    def project(variable: str) -> str:
        return os.environ.get(variable) or _DEFAULT_PROJECT

    match name:
        case "wandb":
            return kind(project("WANDB_PROJECT"), name=config.run_name or os.environ.get("WANDB_NAME") or run_name)
        case "trackio":
            return kind(project("TRACKIO_PROJECT"), name=run_name)
        case "swanlab":
            return kind(project("SWANLAB_PROJECT"), experiment_name=run_name)
        case "mlflow":
            return kind(project("MLFLOW_EXPERIMENT_NAME"), run_name=run_name)
        case "clearml":
            return kind(project("CLEARML_PROJECT"), task_name=os.environ.get("CLEARML_TASK") or run_name)
        case "comet_ml":
            from comet_ml import ExperimentConfig

            return kind(project("COMET_PROJECT_NAME"), experiment_config=ExperimentConfig(name=run_name))
    return kind(run_name, str(Path(config.output_dir, "runs"))) if kind.requires_logging_directory else kind(run_name)
