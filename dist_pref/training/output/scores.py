"""The file of each row's scores that `eval` writes."""

import logging
import os
from pathlib import Path
from typing import Any

from dist_pref.errors import UsageError
from dist_pref.training.output.reporting import to_json

logger = logging.getLogger(__name__)

_WORST_SHOWN = 5


def check_scores_path(file: Path) -> None:
    """Before any model loads. Only an earlier file of scores is replaced."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a+b") as stream:
            stream.seek(0)
            first = stream.readline(1 << 16)
    except OSError as error:
        raise UsageError(f"Cannot write to scores_path: {error}") from error
    if not first:
        file.unlink()
    elif not (first.startswith(b'{"file": ') and b'"lengths/prompt": ' in first):
        raise UsageError(f"{file} exists, and is not a file of scores; choose another scores_path.")


def write_scores(rows: list[dict[str, Any]], file: Path) -> None:
    partial = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        with partial.open("w", encoding="utf-8") as stream:
            stream.writelines(to_json(row) + "\n" for row in rows)
        partial.replace(file)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise UsageError(f"Cannot write to scores_path: {error}") from error
    worst = sorted(rows, key=lambda row: (row.get("rewards/margins", 0), -row["loss"]))[:_WORST_SHOWN]
    shown = "".join(
        f"\n  {row['file']}, row {row['row']}: "
        + ", ".join(f"{name} {row[name]:.4f}" for name in ("rewards/margins", "loss") if name in row)
        for row in worst
    )
    all_tie = len({(row.get("rewards/margins"), row["loss"]) for row in rows}) == 1 < len(rows)
    logger.info(
        "Wrote the scores of %d rows to %s. %s", len(rows), file, "All tie." if all_tie else f"The worst:{shown}"
    )
