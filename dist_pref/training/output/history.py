"""The metrics that a run has logged so far, as records. Each record is one line of `metrics.jsonl`."""

import bisect
import json
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dist_pref.training.config import Config

METRICS_FILE = "metrics.jsonl"

# A step's number under "step", and its metrics by name. A metric that was not finite is None.
Record = dict[str, Any]


def to_json(record: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so those become null."""
    not_finite = [name for name, value in record.items() if isinstance(value, float) and not math.isfinite(value)]
    return json.dumps({**record, **dict.fromkeys(not_finite)})


def read_records(file: Path) -> list[Record]:
    """Returns the records of a file of JSON lines, if it exists. A line that a crash has cut off is left out."""
    if not file.is_file():
        return []
    records = []
    for line in file.read_bytes().splitlines():
        with suppress(ValueError):
            if isinstance(record := json.loads(line), dict) and isinstance(record.get("step"), int):
                records.append(record)
    return records


class History:
    """Each evaluation is ranked as it is added, so that finding the best one never reads all the records again."""

    def __init__(self, config: Config, records: Iterable[Record] = ()) -> None:
        self.records: list[Record] = []
        self.lines: list[str] = []
        self._config = config
        # The steps whose records have the metric for the best model. Step 0 has no checkpoint, so it is left out.
        self._evaluated: list[int] = []
        # The records of those steps, best first, without any whose metric is not finite.
        self._ranking: list[Record] = []
        for record in records:
            self.add(record["step"], record)

    def add(self, step: int, metrics: Mapping[str, Any]) -> Record:
        """Returns the step's record. If the step has one already, as when it is evaluated later, the two are joined."""
        if not self.has(step):
            self.records.append({"step": step})
            self.lines.append("")
        record, name = self.records[-1], self._config.best_metric
        was_ranked = name in record
        record |= json.loads(to_json(metrics))
        self.lines[-1] = json.dumps(record) + "\n"
        if step and name in record and not was_ranked:
            self._evaluated.append(step)
            if record[name] is not None:
                sign = -1 if self._config.best_is_greatest else 1
                bisect.insort(self._ranking, record, key=lambda each: sign * each[name])
        return record

    @property
    def text(self) -> str:
        return "".join(self.lines)

    def has(self, step: int) -> bool:
        """Whether the newest record is that of `step`."""
        return bool(self.records) and self.records[-1]["step"] == step

    def has_evaluation(self, step: int) -> bool:
        return self.has(step) and any(name.startswith("eval_") for name in self.records[-1])

    def best(self, is_allowed: Callable[[int], bool] = lambda step: True) -> Record | None:
        """Returns the record of the best evaluation among the allowed steps. The earliest wins a tie."""
        return next((record for record in self._ranking if is_allowed(record["step"])), None)

    @property
    def is_out_of_patience(self) -> bool:
        """Whether `early_stopping_patience` evaluations have come after the best one."""
        patience, best = self._config.early_stopping_patience, self.best()
        since_best = len(self._evaluated) - bisect.bisect(self._evaluated, best["step"] if best else 0)
        return patience is not None and since_best >= patience
