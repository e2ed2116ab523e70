"""How far a run has come."""

import logging
from dataclasses import dataclass, field
from statistics import fmean
from typing import TypedDict

from dist_pref.data.lengths import Lengths
from dist_pref.losses.metrics import with_length_correlation

logger = logging.getLogger(__name__)

_WAIT_WORTH_A_WARNING, _SHARE_WORTH_A_WARNING = 1.0, 0.05


class DataWaits:
    """Warns when the steps have had to wait for data, and again whenever the total wait has grown tenfold."""

    def __init__(self, runtime_at_start: float) -> None:
        self._start, self._seconds, self._next_warning = runtime_at_start, 0.0, _WAIT_WORTH_A_WARNING

    def add(self, step: int, seconds: float, runtime: float) -> None:
        self._seconds += seconds
        if self._seconds > max(self._next_warning, _SHARE_WORTH_A_WARNING * (runtime - self._start)):
            self._next_warning = 10 * self._seconds
            logger.warning(
                "Step %d waited for data; the steps have waited %.1f s so far. Give rank 0's node more cores or the "
                "data a faster disk, or remove streaming so that the data is tokenised once, before training.",
                step, self._seconds,
            )  # fmt: skip


class StreamPosition(TypedDict):
    epoch: int
    rows_before: int  # the rows of the stream before the current window
    window: str  # the window's digest
    steps: int  # the steps taken within the window


@dataclass
class Progress:
    """A checkpoint stores these fields, so that a resumed run logs the same values as an uninterrupted one."""

    step: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    num_tokens: int = 0
    train_runtime: float = 0.0
    stream: StreamPosition | None = None
    # The values that are logged for the newest step alone, and not averaged.
    last_step: dict[str, float] = field(default_factory=dict)
    # The fields below cover the steps since the last logged one.
    step_metrics: list[dict[str, float]] = field(default_factory=list)
    tokens: int = 0
    seconds: float = 0.0

    def add_step(self, metrics: dict[str, float], lengths: Lengths, seconds: float) -> None:
        self.step += 1
        self.num_tokens += int(lengths.unshared_tokens.sum())  # as TRL counts them
        self.train_runtime += seconds
        self.step_metrics.append(metrics)
        self.tokens += int(lengths.tokens.sum())
        self.seconds += seconds

    def take_summary(self) -> dict[str, float]:
        """Returns the totals, and the mean metrics of the steps since the last call. It then forgets those steps."""
        names = dict.fromkeys(name for step in self.step_metrics for name in step)  # unpaired steps may lack a side
        means = {name: fmean(step[name] for step in self.step_metrics if name in step) for name in names}
        totals = {name: getattr(self, name) for name in ("num_tokens", "skipped_steps", "train_runtime")}
        summary = (
            with_length_correlation(means) | totals | {"tokens_per_second": self.tokens / self.seconds} | self.last_step
        )
        self.step_metrics, self.tokens, self.seconds = [], 0, 0.0
        return summary
