"""Where a run's numbers go: the progress bar, the log, `metrics.jsonl` and the trackers. Only rank 0 writes."""

import json
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from dist_pref.common.log import json_line, one_line
from dist_pref.parallel.launcher import launched_rank
from dist_pref.training.config import MEAN_LENGTH, STOPPED_SHARE, Config
from dist_pref.training.output.trackers import Sample, Trackers

logger = logging.getLogger(__name__)

METRICS_FILE, SAMPLES_FILE = "metrics.jsonl", "samples.jsonl"
_HEADLINES = (
    "loss", "rewards/accuracies", "rewards/margins", "rewards/chosen", "rewards/rejected", STOPPED_SHARE, MEAN_LENGTH,
)  # fmt: skip
# The answers are then a twentieth as likely as they were.
_NATS_WORTH_A_WARNING = 3.0


def eval_prefix(set_name: str) -> str:
    return f"eval_{set_name}_" if set_name else "eval_"


def metric_prefixes(config: Config) -> dict[str, str]:
    """Each prefix that the run's metrics may have, and what it stands for."""
    named = config.eval_dataset_name if isinstance(config.eval_dataset_name, dict) else {}
    return {"": "training", "eval_": "evaluation"} | {eval_prefix(name): name for name in named}


def to_json(record: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity; they become null."""
    return json.dumps(
        {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in record.items()
        }
    )


def samples_up_to(file: Path, step: int) -> str:
    """The whole lines of a run's samples, as far as `step`."""
    lines = file.read_text(encoding="utf-8", errors="replace").split("\n")[:-1] if file.is_file() else []
    steps = (re.match(r'{"step": (\d+),', line) for line in lines)
    return "".join(f"{found.string}\n" for found in steps if found and int(found[1]) <= step)


def progress_bar(title: str, total: int, unit: str, config: Config, **others: Any) -> tqdm:
    is_hidden = config.disable_tqdm or launched_rank() > 0
    return tqdm(desc=one_line(title), total=total, unit=unit, disable=is_hidden, **others)


class Reporter:
    """No failed write ends the run. The lines are kept in memory, and checkpoints take them from there."""

    def __init__(self, config: Config, trackers: Trackers, earlier_lines: str) -> None:
        self.lines = earlier_lines
        self._file, self._file_is_whole = Path(config.output_dir, METRICS_FILE), True
        self._trackers = trackers
        self._config, self._warned = config, set[str]()
        self._headlines = [prefix + name for prefix in metric_prefixes(config) for name in _HEADLINES]

    def write(self, step: int, record: Mapping[str, float]) -> None:
        """A second record of one step, as when a run is stopped and then evaluated, joins the first one's line."""
        start = self.lines.rfind("\n", 0, -1) + 1
        if self.lines.startswith(f'{{"step": {step},', start):
            self.lines, first, self._file_is_whole = self.lines[:start], json.loads(self.lines[start:]), False
        else:
            first = {"step": step}
        self.lines += (line := to_json(first | dict(record)) + "\n")
        if launched_rank():
            return
        self._append(line)
        shown = ", ".join(f"{name} {record[name]:.4f}" for name in self._headlines if name in record)
        logger.info("Step %d: %s", step, one_line(shown))
        for prefix, warning in chosen_declines(json.loads(line), self.lines, self._config).items():
            if prefix not in self._warned:
                logger.warning("%s", warning)
                self._warned.add(prefix)
        self._trackers.log(record, step)

    def has_evaluation(self, step: int) -> bool:
        last = json.loads(self.lines.splitlines()[-1]) if self.lines else {}
        return last.get("step") == step and any(name.startswith("eval_") for name in last)

    def write_samples(self, step: int, samples: list[Sample]) -> None:
        if launched_rank():
            return
        file = self._file.with_name(SAMPLES_FILE)
        try:
            with file.open("a", encoding="utf-8") as stream:
                stream.writelines(json_line({"step": step} | each) + "\n" for each in samples)
        except OSError as error:
            logger.warning("Cannot write to %s: %s", file, error)
        self._trackers.log_samples(samples, step)

    def _append(self, line: str) -> None:
        try:
            with self._file.open("a" if self._file_is_whole else "w") as file:
                file.write(line if self._file_is_whole else self.lines)
            self._file_is_whole = True
        except OSError as error:
            logger.warning("Cannot write to %s, which will catch up once there is room: %s", self._file, error)
            self._file_is_whole = False


def chosen_declines(line: Mapping[str, Any], lines: str, config: Config) -> dict[str, str]:
    """A warning for each prefix of `line` whose chosen answers have become much less likely, which the loss hides.

    Without a reference, only an evaluation set can tell, by its first evaluation among `lines`.
    """
    warnings, has_ratio = {}, config.needs_reference and config.preference_losses[0].reward == "logratio"
    for prefix in metric_prefixes(config):
        key = prefix + ("rewards/chosen" if has_ratio else "logps/chosen")
        if line.get(key) is None or not (has_ratio or prefix):
            continue
        if has_ratio:
            lost = -line[key] / config.beta
        else:
            first = next(json.loads(each) for each in lines.splitlines() if f"{json.dumps(key)}: " in each)
            lost = (first[key] or line[key]) - line[key]
        if lost > _NATS_WORTH_A_WARNING:
            warnings[prefix] = (
                f"At step {line['step']}, the chosen {'evaluation' if prefix else 'training'} answers have lost "
                f"{lost:.1f} nats each, so the model writes them less readily, whatever the margin. If its answers "
                "get worse, add sft to loss_type, or lower learning_rate."
            )
    return warnings
