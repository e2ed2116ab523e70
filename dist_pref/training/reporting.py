"""Where a run's numbers go: the progress bar, the log, `metrics.jsonl` and the trackers."""

import json
import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate import PartialState
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker
from tqdm import tqdm

from dist_pref.training.config import Config
from dist_pref.training.passes import Passed

logger = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"
_HEADLINES = [prefix + name for prefix in ("", "eval_") for name in ("loss", "rewards/accuracies", "rewards/margins")]


def to_json(record: Mapping[str, float]) -> str:
    """JSON has no NaN or infinity; they become null."""
    return json.dumps({name: value if math.isfinite(value) else None for name, value in record.items()})


class Reporter:
    """Collects steps, and writes their means when asked."""

    def __init__(self, config: Config, total_steps: int) -> None:
        self._file = Path(config.output_dir, METRICS_FILE)
        self._file.write_text("")
        self._closing = ExitStack()
        self._trackers = [self._start_tracker(name, config) for name in config.trackers]
        self._bar = tqdm(desc="Training", total=total_steps, unit="step", disable=config.disable_tqdm)
        self._closing.enter_context(self._bar)
        self._unwritten: list[Passed] = []
        self._seconds = 0.0  # spent on the unwritten steps
        self._runtime = 0.0
        self._clock = time.perf_counter()
        self._num_tokens = 0

    def close(self) -> None:
        self._closing.close()

    def add_step(self, passed: Passed) -> None:
        self._unwritten.append(passed)
        # TRL's meaning: the prompt counts once for each answer.
        self._num_tokens += 2 * passed.prompt_tokens + passed.answer_tokens
        self._bar.set_postfix_str(f"{self._tokens_per_second():,.0f} tokens/s", refresh=False)
        self._bar.update()

    def summarise(self) -> dict[str, float]:
        """The means of the steps since the last summary."""
        steps = [passed.metrics.means() for passed in self._unwritten]
        summary = {name: fmean(step[name] for step in steps) for name in steps[0]}
        summary |= {"num_tokens": self._num_tokens, "tokens_per_second": self._tokens_per_second()}
        self._runtime += self._seconds
        self._unwritten, self._seconds = [], 0.0
        return summary | {"train_runtime": self._runtime}

    def write(self, step: int, record: Mapping[str, float]) -> None:
        with self._file.open("a") as file:
            print(to_json({"step": step, **record}), file=file)
        for tracker in self._trackers:
            tracker.log(dict(record), step=step)
        logger.info(
            "Step %d: %s", step, ", ".join(f"{name} {record[name]:.4f}" for name in _HEADLINES if name in record)
        )

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Keeps what is not training out of the training speed."""
        self._tick()
        yield
        self._clock = time.perf_counter()

    def _tick(self) -> None:
        now = time.perf_counter()
        self._seconds, self._clock = self._seconds + now - self._clock, now

    def _tokens_per_second(self) -> float:
        self._tick()
        return sum(passed.prompt_tokens + passed.answer_tokens for passed in self._unwritten) / self._seconds

    def _start_tracker(self, name: str, config: Config) -> GeneralTracker:
        PartialState()  # the trackers ask it which process they are in
        kind = LOGGER_TYPE_TO_CLASS[name]
        folder = [str(Path(config.output_dir, "runs"))] if kind.requires_logging_directory else []
        tracker = kind(config.run_name or Path(config.output_dir).resolve().name, *folder)
        tracker.start()
        self._closing.callback(tracker.finish)
        settings: dict[str, Any] = config.model_dump()
        tracker.store_init_configuration(
            {
                key: value if isinstance(value, int | float | str) else json.dumps(value)
                for key, value in settings.items()
            }
        )
        return tracker
