"""Takes a source's rows to token ids, in order, and counts those that are cut or dropped."""

import itertools
import json
import multiprocessing
import os
import signal
import threading
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset

from dist_pref import private
from dist_pref.data.example import ChatPair, Note, Pair, UnusableRow
from dist_pref.data.options import DataOptions
from dist_pref.data.read.formats import Row, recognise, refuse_media
from dist_pref.data.read.images import image_entries, read_images
from dist_pref.data.read.sources import Place, Source
from dist_pref.data.tokenize.encoding import CausalEncoding
from dist_pref.errors import UsageError

_ROWS_IN_A_TASK = 64
# Terminals and launchers send these to the whole process group, and a worker's death would break off the checkpoint.
_SIGNALS_FOR_THE_PARENT = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


class ReadRow(NamedTuple):
    place: Place
    notes: set[Note]
    # The rest is empty if the row was dropped.
    lengths: tuple[int, ...] = ()
    tokens: np.ndarray = np.zeros(0, np.int32)
    # JSON: the text for the processor, and where the images are.
    images: bytes = b""
    hash: int = 0


class RowReader:
    def __init__(self, source: Source, encoding: CausalEncoding, vocab_size: int, options: DataOptions) -> None:
        self.source, self.encoding, self.vocab_size, self.options = source, encoding, vocab_size, options
        self._columns = dict.fromkeys(source.origin.columns)
        try:
            self.format = recognise(source.origin.columns)
        except UsageError as error:
            raise UsageError(f"{source.origin.label}: {error}") from None

    def rows(self, skipped: int = 0, ahead: int = 0) -> Generator[ReadRow, None, None]:
        """With `ahead`, other processes work on that many rows before they are asked for."""
        workers = self.options.dataset_num_proc or int(ahead > 0)
        loader = DataLoader(
            _Tasks(self),
            batch_size=None,
            sampler=_in_tasks(itertools.islice(self.source, skipped, None)),
            num_workers=workers,
            collate_fn=list,
            worker_init_fn=_live_as_long_as_the_parent,
            prefetch_factor=2 + ahead // (_ROWS_IN_A_TASK * workers) if workers else None,
            generator=torch.Generator(),  # or it would draw from the run's
        )
        # Workers inherit the mask, so they are safe from the moment they start.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS_FOR_THE_PARENT)
        try:
            tasks: Any = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            for result in itertools.chain.from_iterable(tasks):
                if isinstance(result, UsageError):
                    raise result
                yield result
        finally:
            if workers:  # a traceback would keep them alive, and Python's exit would wait for them
                private.shut_down_workers(tasks)

    def read(self, place: Place, row: Row) -> ReadRow | UsageError:
        try:
            return self._read(place, row)
        except UnusableRow as unusable:
            return ReadRow(place, {unusable.note})
        except UsageError as error:
            return UsageError(f"{place}: {error}")
        except (TypeError, UnicodeError):
            if not any("\ud800" <= letter <= "\udfff" for letter in json.dumps(row, ensure_ascii=False, default=str)):
                raise
            return UsageError(f"{place}: it holds half of a surrogate pair, as when an emoji is cut; remove that.")

    def _read(self, place: Place, row: Row) -> ReadRow:
        refuse_media(row)
        late = [column for column, value in row.items() if value is not None and column not in self._columns]
        if late and (own := recognise([*self._columns, *late])) is not self.format:
            raise UsageError(f"its format is {own.name}, but the first rows' is {self.format.name}; use one.")
        usual = {column: row.get(column) for column in self._columns}
        example, notes = self.format.read(usual | {column: row[column] for column in late}), set[Note]()
        if late and type(example) is not type(self.format.read(usual)):
            raise UsageError(f"{late} make it a conversation, but the first rows are plain text; add them to row 1.")
        entries = image_entries(row)
        if entries and not self.source.origin.has_image_column:
            raise UsageError("the row has images, but the first rows have no such column; give every row one.")
        images = read_images(entries, self.source.origin.folder)
        if self.options.chat_template_kwargs and not (images or isinstance(example, ChatPair)):
            raise UsageError("chat_template_kwargs is set, but the row is not a conversation; remove the key.")
        whole, image_prompt = encoded = self.encoding.encode(example, images, notes)
        # An image's token is never scored, and Llama 3.2 Vision's head has no row for it.
        prompt_ids = set(whole.prompt_ids) - {self.encoding.placeholder} if images else whole.prompt_ids
        if (largest := max(max(ids, default=0) for ids in (prompt_ids, *whole[1:]))) >= self.vocab_size:
            raise UsageError(f"token id {largest} is outside the model's vocabulary of {self.vocab_size}.")
        pair = self.encoding.cut(encoded)
        if pair != whole:
            notes.add(Note.CUT)
        if pair.chosen_ids == pair.rejected_ids:
            notes.add(Note.EQUAL)
        if not isinstance(example, Pair) and example.has_empty_answer:
            notes.add(Note.EMPTY)
        pixels = b"".join(str(image.size).encode() + image.tobytes() for image in images)
        return ReadRow(
            place,
            notes,
            tuple(map(len, pair)),
            np.array(pair.prompt_ids + pair.chosen_ids + pair.rejected_ids, np.int32),
            json.dumps([image_prompt, entries]).encode() if image_prompt else b"",
            # Checkpoints and the reference's cache know the data by these.
            xxhash.xxh3_64_intdigest(str(tuple(pair)).encode() + pixels) >> 1,
        )


# A fault travels as a value, so that it is raised in its turn, after the rows before it.
_Task = list[tuple[Place, Row] | UsageError]


def _in_tasks(rows: Iterable[tuple[Place, Row]]) -> Iterator[_Task]:
    task: _Task = []
    try:
        for row in rows:
            task.append(row)
            if len(task) == _ROWS_IN_A_TASK:
                yield task
                task = []
    except UsageError as error:
        task.append(error)
    yield task


class _Tasks(Dataset):
    def __init__(self, reader: RowReader) -> None:
        self._reader = reader

    def __getitem__(self, task: Any) -> list[ReadRow | UsageError]:
        return [entry if isinstance(entry, UsageError) else self._reader.read(*entry) for entry in task]


def _live_as_long_as_the_parent(_: int) -> None:
    for number in _SIGNALS_FOR_THE_PARENT:
        signal.signal(number, signal.SIG_IGN)

    def end_with(parent: Any) -> None:
        parent.join()
        os._exit(1)  # a clean exit would wait for ever to hand over its results, holding the parent's locks

    threading.Thread(target=end_with, args=[multiprocessing.parent_process()], daemon=True).start()


class Tally:
    def __init__(self, reader: RowReader) -> None:
        self._reader, self.rows, self.kept = reader, 0, 0
        self._counts: Counter[Note] = Counter()
        self._firsts: dict[Note, Place] = {}

    def usable(self, rows: Iterable[ReadRow]) -> Iterator[ReadRow]:
        for row in rows:
            self.rows += 1
            self._counts.update(row.notes)
            for note in row.notes:
                self._firsts.setdefault(note, row.place)
            if row.lengths:
                self.kept += 1
                yield row

    def report(self) -> str:
        (label, _, columns), row_format = self._reader.source.origin, self._reader.format
        details = ""
        for note in filter(self._counts.get, Note):
            place = str(self._firsts[note]).removeprefix(f"{label}, ")
            details += f"\n  {self._counts[note]} {note.value} (first: {place})"
        if unused := row_format.unused(columns):
            details += f"\n  Columns that are not used: {', '.join(map(repr, unused))}"
        if not self.kept:
            raise UsageError(f"{label}: none of its {self.rows} rows is usable (read as {row_format.name}).{details}")
        return f"{label}: kept {self.kept} of {self.rows} rows (format: {row_format.name}).{details}"
