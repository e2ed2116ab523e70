from collections.abc import Iterator
from contextlib import contextmanager

from dist_pref.common.log import printable


class UsageError(ValueError):
    """Something the user can mend. The message names the cause and the fix; the command line shows it alone."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote the user's text, and ends up on a terminal


@contextmanager
def errors_about(subject: object) -> Iterator[None]:
    """Starts the message of any UsageError with `subject`, such as a file and row."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{subject}: {error}") from None


@contextmanager
def as_usage_error(failure: str, *kinds: type[Exception], fix: str = "") -> Iterator[None]:
    """Turns an `OSError`, or an error of the other `kinds`, into a UsageError that reads "failure: error. fix"."""
    caught: tuple[type[Exception], ...] = (OSError, *kinds)
    try:
        yield
    except caught as error:
        raise UsageError(f"{failure}: {error}. {fix}" if fix else f"{failure}: {error}") from error
