"""The file of each row's scores that `eval` writes."""

import errno
import logging
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dist_pref.common.log import one_line
from dist_pref.errors import UsageError, as_usage_error
from dist_pref.training.output.history import to_json

logger = logging.getLogger(__name__)

_WORST_SHOWN = 5
_OPEN_FILE = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/self/fd/\d+")


def check_scores_path(file: Path) -> None:
    """Refuses a path that cannot be written, or that holds anything but earlier scores. Called before models load."""
    with as_usage_error("Cannot write to scores_path"):
        if _is_stream(file):  # opening a pipe and closing it again would end its reader
            if not os.access(file, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(file))
            return
        target = Path(os.path.realpath(file))
        if target.exists() and not target.is_file():
            raise UsageError(f"{file} is a folder, a disk or a socket; choose another scores_path.")
        target.parent.mkdir(parents=True, exist_ok=True)
        is_new = not target.exists()
        with target.open("a+b") as stream:
            stream.seek(0)
            first = stream.readline(1 << 16)
        if is_new:
            target.unlink()
    if first and not (first.startswith(b'{"file": ') and b'"lengths/prompt": ' in first):
        raise UsageError(f"{file} exists, and is not a file of scores; choose another scores_path.")


def _is_stream(file: Path) -> bool:
    """Whether `file` is a device, a pipe, or a name such as /dev/stdout for a file that the shell has opened."""
    return file.is_char_device() or file.is_fifo() or bool(_OPEN_FILE.fullmatch(os.path.abspath(file)))


def _write_lines(lines: Iterable[str], file: Path) -> None:
    """Appends to a stream, and replaces a plain file in one step. A link to that file stays a link."""
    if _is_stream(file):
        with file.open("a", encoding="utf-8") as stream:
            stream.writelines(lines)
        return
    target = Path(os.path.realpath(file))
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        with partial.open("w", encoding="utf-8") as stream:
            stream.writelines(lines)
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_scores(rows: list[dict[str, Any]], file: Path) -> None:
    with as_usage_error("Cannot write to scores_path"):
        _write_lines((to_json(row) + "\n" for row in rows), file)
    worst = sorted(rows, key=lambda row: (row.get("rewards/margins", 0), -row["loss"]))[:_WORST_SHOWN]
    shown = "".join(
        f"\n  {one_line(row['file'])}, row {row['row']}: "
        + ", ".join(f"{name} {row[name]:.4f}" for name in ("rewards/margins", "loss") if name in row)
        for row in worst
    )
    all_tie = len({(row.get("rewards/margins"), row["loss"]) for row in rows}) == 1 < len(rows)
    logger.info(
        "Wrote the scores of %d rows to %s. %s", len(rows), file, "All tie." if all_tie else f"The worst:{shown}"
    )
