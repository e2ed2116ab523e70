"""Fails a run whose gradients have stopped being finite, and says what is left of it."""

import math
from pathlib import Path

from dist_pref.training.checkpoint.folders import list_checkpoints, step_of
from dist_pref.training.checkpoint.format import Checkpoint
from dist_pref.training.config import Config
from dist_pref.training.progress import Progress

# fp16's loss scaling may have to halve its scale 16 times at the start, and skips a step each time.
_MAX_SKIPS_IN_A_ROW = 20
# Later it tries a higher scale now and then, and skips a few steps if that overflows. A run may end on such steps.
_MAX_OVERFLOWS_AT_END = 3


def has_diverged(progress: Progress, config: Config, *, is_last: bool, loss: float = 0.0) -> bool:
    """Whether so many steps were skipped that the run has failed. `loss` is the newest step's, if it is known."""
    skipped = progress.skipped_in_a_row
    is_rescaling = config.fp16 and math.isfinite(loss) and skipped <= min(_MAX_OVERFLOWS_AT_END, progress.step / 2)
    return skipped >= _MAX_SKIPS_IN_A_ROW or (is_last and skipped > 0 and not is_rescaling)


def explain_divergence(progress: Progress, config: Config, resumed: Checkpoint | None) -> str:
    """Returns the error message, on rank 0. A checkpoint is sound if a later step had a finite gradient."""
    skipped, last_finite = progress.skipped_in_a_row, progress.step - progress.skipped_in_a_row
    folders = {step_of(folder): folder for folder in list_checkpoints(Path(config.output_dir))}
    if resumed:  # the resumed checkpoint may be in another run's folder
        folders.setdefault(resumed.progress.step, resumed.folder)
    sound = max((step for step in folders if step < last_finite), default=None)
    steps = "the last step" if skipped == 1 else f"{skipped} steps in a row"
    text = f"The gradient was not finite in {steps}, from step {last_finite + 1} on, so the run has failed. "
    if sound:
        text += f"The last sound checkpoint is {folders[sound]}. "
    elif last_finite not in folders:
        text += "No checkpoint is from before that. "
    if last_finite in folders:
        text += (
            f"{folders[last_finite]} has the weights on which step {last_finite + 1} failed, so it is sound only if "
            "the data or the loss is at fault. "
        )
    other_fix = ", or with bf16 in place of fp16" if config.fp16 else ""
    return f"{text}Start a new run with a lower learning_rate{other_fix}."
