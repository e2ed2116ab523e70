"""Where a run's numbers go: the progress bar, the log, `metrics.jsonl` and the trackers. Only rank 0 writes."""

import json
import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, TypedDict

from tqdm import tqdm

from dist_pref.parallel.launcher import launched_rank
from dist_pref.training.config import Config
from dist_pref.training.output.trackers import Trackers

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
    # What a line says of the newest step alone.
    last_step: dict[str, float] = field(default_factory=dict)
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
        summary = means | totals | {"tokens_per_second": self.tokens / self.seconds} | self.last_step
        self.step_metrics, self.tokens, self.seconds = [], 0, 0.0
        return summary

    def own_line(self, file: Path) -> str:
        """This step's line, if it was still to be logged and `file` has it. The run's time tells it from another's."""
        with suppress(OSError, ValueError, KeyError):
            for line in file.read_text().splitlines() if self.step_metrics else ():
                if (
                    line.startswith(f'{{"step": {self.step},')
                    and json.loads(line)["train_runtime"] == self.train_runtime
                ):
                    return line + "\n"
        return ""


class Reporter:
    """No failed write ends the run. The lines are kept in memory, and checkpoints take them from there."""

    def __init__(self, config: Config, trackers: Trackers, earlier_lines: str) -> None:
        self.lines = earlier_lines
        self._file, self._file_is_whole = Path(config.output_dir, METRICS_FILE), True
        self._trackers = trackers

    def write(self, step: int, record: Mapping[str, float]) -> None:
        if launched_rank():
            return
        self._append(to_json({"step": step, **record}) + "\n")
        logger.info(
            "Step %d: %s", step, ", ".join(f"{name} {record[name]:.4f}" for name in _HEADLINES if name in record)
        )
        self._trackers.log(record, step)

    def _append(self, line: str) -> None:
        self.lines += line
        try:
            with self._file.open("a" if self._file_is_whole else "w") as file:
                file.write(line if self._file_is_whole else self.lines)
            self._file_is_whole = True
        except OSError as error:
            logger.warning("Cannot write to %s, which will catch up once there is room: %s", self._file, error)
            self._file_is_whole = False
