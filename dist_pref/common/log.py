"""Guards the log: a failed write to it ends no run, and a name in it cannot steer the terminal."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

# Control characters but for tab and newline, line separators, bidirectional overrides, and undecodable bytes.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@contextmanager
def guarding_log() -> Iterator[None]:
    """Covers whatever prints meanwhile: progress bars, other libraries, and a user's loss."""
    # A logger's filters do not see its children's records.
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] == "dist_pref":
            logging.getLogger(name).addFilter(spell_out_escape_codes)
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            if stream is not None and not isinstance(stream, _Forgiving):
                stack.callback(_drop_what_cannot_be_written, stream)
                stack.enter_context(redirect(_Forgiving(stream)))
        yield


def spell_out_escape_codes(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if printable(message) != message:
        record.msg, record.args = printable(message), ()
    return True


class _Forgiving:
    """A text stream that drops what it cannot write: `tee` has died, the terminal has closed, or the disk is full."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _drop_what_cannot_be_written(stream: Any) -> None:
    """Otherwise Python flushes it on exit, fails, and turns the exit status into 120."""
    with suppress(ValueError):  # it is closed, or has no descriptor
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def one_line(text: str) -> str:
    """For a name that must not start a line of its own."""
    return printable(text).replace("\n", r"\n")


def json_line(value: Any) -> str:
    """Letters stay readable. What `printable` would spell out is escaped, since many readers end a line at U+2028."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))


def printable(text: str) -> str:
    """For a terminal: escape codes are spelt out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
