"""Reads a source a window of pairs at a time, with nothing kept on disk."""

import itertools
import logging
from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple

from dist_pref.data.pairs import Block, as_block
from dist_pref.data.reading import RowReader, Tally

logger = logging.getLogger(__name__)


class Window(NamedTuple):
    block: Block
    rows_before: int


def windows(open_reader: Callable[[], RowReader], pairs: int | None, skipped: int = 0) -> Generator[Window, None, None]:
    """One pass, from past the first `skipped` rows. Without `pairs` it is one window. The last may be short."""
    reader = open_reader()
    tally, rows_before, reported = Tally(reader), skipped, 0
    with closing(reader.rows(skipped, ahead=pairs or 0)) as rows:
        usable = tally.usable(rows)
        while window := list(itertools.islice(usable, pairs)):
            if tally.rows >= 10 * reported:
                logger.info("So far, %s", tally.report())
                reported = tally.rows
            yield Window(as_block(window), rows_before)
            rows_before = skipped + tally.rows
    if tally.rows > reported or not (tally.rows or skipped):  # the report refuses a stream with no rows
        logger.info("%s", tally.report())
