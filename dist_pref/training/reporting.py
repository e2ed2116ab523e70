"""Where a run's numbers go: the progress bar, the log, `metrics.jsonl` and the trackers. Only rank 0 writes."""

import json
import logging
import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, TypedDict

from accelerate import PartialState
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker
from tqdm import tqdm

from dist_pref.parallel.world import launched_rank
from dist_pref.training.checkpoint_folders import explaining_writes
from dist_pref.training.config import Config

logger = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"
_HEADLINES = [prefix + name for prefix in ("", "eval_") for name in ("loss", "rewards/accuracies", "rewards/margins")]


def to_json(record: Mapping[str, float]) -> str:
    """JSON has no NaN or infinity; they become null."""
    return json.dumps({name: value if math.isfinite(value) else None for name, value in record.items()})


def progress_bar(title: str, total: int, unit: str, config: Config, **others: Any) -> tqdm:
    return tqdm(desc=title, total=total, unit=unit, disable=config.disable_tqdm or launched_rank() > 0, **others)


class StreamPosition(TypedDict):
    epoch: int
    rows_before: int  # the window
    window: str  # its digest
    steps: int  # taken within it


@dataclass
class Progress:
    """How far a run has come. A checkpoint stores it, so that a resumed run logs what the unbroken one would."""

    step: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    num_tokens: int = 0
    train_runtime: float = 0.0
    stream: StreamPosition | None = None
    # Since the last logged step:
    step_metrics: list[dict[str, float]] = field(default_factory=list)
    tokens: int = 0
    seconds: float = 0.0

    def add_step(self, metrics: dict[str, float], prompt_tokens: int, answer_tokens: int, seconds: float) -> None:
        self.step += 1
        self.num_tokens += 2 * prompt_tokens + answer_tokens  # as TRL counts them
        self.train_runtime += seconds
        self.step_metrics.append(metrics)
        self.tokens += prompt_tokens + answer_tokens
        self.seconds += seconds

    def summarise(self) -> dict[str, float]:
        """The means of the steps since the last summary, and the totals."""
        means = {name: fmean(step[name] for step in self.step_metrics) for name in self.step_metrics[0]}
        totals = {name: getattr(self, name) for name in ("num_tokens", "skipped_steps", "train_runtime")}
        summary = means | totals | {"tokens_per_second": self.tokens / self.seconds}
        self.step_metrics, self.tokens, self.seconds = [], 0, 0.0
        return summary


class Reporter(ExitStack):
    def __init__(self, config: Config, first_step: int, total_steps: int, earlier_lines: str) -> None:
        super().__init__()
        self._file = Path(config.output_dir, METRICS_FILE)
        self._writes = launched_rank() == 0
        if self._writes:
            with explaining_writes(self._file.parent):
                self._file.write_text(earlier_lines)
        self._trackers = [self._start_tracker(name, config) for name in config.trackers if self._writes]
        self._bar = self.enter_context(progress_bar("Training", total_steps, "step", config, initial=first_step))

    def show_step(self, progress: Progress) -> None:
        self._bar.set_postfix_str(f"{progress.tokens / progress.seconds:,.0f} tokens/s", refresh=False)
        self._bar.update()

    def write(self, step: int, record: Mapping[str, float]) -> None:
        if not self._writes:
            return
        with explaining_writes(self._file.parent), self._file.open("a") as file:
            print(to_json({"step": step, **record}), file=file)
        for tracker in self._trackers:
            tracker.log(dict(record), step=step)
        logger.info(
            "Step %d: %s", step, ", ".join(f"{name} {record[name]:.4f}" for name in _HEADLINES if name in record)
        )

    def last_line(self) -> dict[str, float]:
        return json.loads(self._file.read_text().splitlines()[-1])

    def _start_tracker(self, name: str, config: Config) -> GeneralTracker:
        PartialState()  # the trackers ask it which process they are in
        kind = LOGGER_TYPE_TO_CLASS[name]
        folder = [str(Path(config.output_dir, "runs"))] if kind.requires_logging_directory else []
        tracker = kind(config.run_name or Path(config.output_dir).resolve().name, *folder)
        tracker.start()
        self.callback(tracker.finish)
        settings = config.model_dump().items()
        tracker.store_init_configuration(
            {k: v if isinstance(v, int | float | str) else json.dumps(v, default=str) for k, v in settings}
        )
        return tracker
