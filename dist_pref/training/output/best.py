"""Which evaluation was the best. It is read off the lines of metrics, so a resumed run needs no other state."""

import json
from pathlib import Path
from typing import Any

from dist_pref.training.config import Config


def _evaluations(lines: str, config: Config) -> list[dict[str, Any]]:
    """The untrained model's is left out, since it has no checkpoint."""
    return [line for line in map(json.loads, lines.splitlines()) if line["step"] and config.best_metric in line]


def best_line(lines: str, config: Config) -> dict[str, Any] | None:
    """The first of any that tie. One whose metric is not finite never counts."""
    finite = [line for line in _evaluations(lines, config) if line[config.best_metric] is not None]
    return (max if config.best_is_greatest else min)(finite, key=lambda line: line[config.best_metric], default=None)


def best_saved_step(lines: str, config: Config) -> int | None:
    """The step whose model is the run's result, if that is chosen by its metric."""
    return best["step"] if config.load_best_model_at_end and (best := best_line(lines, config)) else None


def best_checkpoint(lines: str, config: Config) -> Path | None:
    best = best_line(lines, config) if config.tracks_best else None
    return Path(config.output_dir, f"checkpoint-{best['step']}") if best else None


def is_out_of_patience(lines: str, config: Config) -> bool:
    if not config.early_stopping_patience:
        return False
    step = best["step"] if (best := best_line(lines, config)) else 0
    return sum(line["step"] > step for line in _evaluations(lines, config)) >= config.early_stopping_patience
