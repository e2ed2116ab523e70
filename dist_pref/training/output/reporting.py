"""Where a run's numbers go: the progress bar, the log, `metrics.jsonl` and the trackers. Only rank 0 writes."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from dist_pref.parallel.launcher import launched_rank
from dist_pref.training.config import Config
from dist_pref.training.output.trackers import Trackers

logger = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"
_HEADLINES = ("loss", "rewards/accuracies", "rewards/margins")


def eval_prefix(set_name: str) -> str:
    return f"eval_{set_name}_" if set_name else "eval_"


def metric_prefixes(config: Config) -> dict[str, str]:
    """Each prefix that the run's metrics may have, and what it stands for."""
    named = config.eval_dataset_name if isinstance(config.eval_dataset_name, dict) else {}
    return {"": "training", "eval_": "evaluation"} | {eval_prefix(name): name for name in named}


def to_json(record: Mapping[str, float]) -> str:
    """JSON has no NaN or infinity; they become null."""
    return json.dumps({name: value if math.isfinite(value) else None for name, value in record.items()})


def progress_bar(title: str, total: int, unit: str, config: Config, **others: Any) -> tqdm:
    return tqdm(desc=title, total=total, unit=unit, disable=config.disable_tqdm or launched_rank() > 0, **others)


class Reporter:
    """No failed write ends the run. The lines are kept in memory, and checkpoints take them from there."""

    def __init__(self, config: Config, trackers: Trackers, earlier_lines: str) -> None:
        self.lines = earlier_lines
        self._file, self._file_is_whole = Path(config.output_dir, METRICS_FILE), True
        self._trackers = trackers
        self._headlines = [prefix + name for prefix in metric_prefixes(config) for name in _HEADLINES]

    def write(self, step: int, record: Mapping[str, float]) -> None:
        if launched_rank():
            return
        self._append(to_json({"step": step, **record}) + "\n")
        logger.info(
            "Step %d: %s", step, ", ".join(f"{name} {record[name]:.4f}" for name in self._headlines if name in record)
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
