"""Counts the rows of one source that were kept, cut or dropped."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field

from dist_pref.data.example import Note
from dist_pref.data.read.row_values import MAPPED_VALUES
from dist_pref.errors import UsageError

logger = logging.getLogger(__name__)


@dataclass
class Report:
    """The cache stores a report as JSON beside the tokens."""

    label: str
    format: str
    unused_columns: list[str]
    unused_keys: list[str]  # of messages
    skips_template: bool = False  # its prompts are plain text, although the model has a chat template
    rows: int = 0
    kept: int = 0
    # The keys of these two are the names of notes.
    counts: dict[str, int] = field(default_factory=dict)
    first_places: dict[str, str] = field(default_factory=dict)

    def count(self, place: object, notes: Collection[Note], *, is_kept: bool) -> None:
        self.rows += 1
        self.kept += is_kept
        for note in notes:
            self.counts[note.name] = self.counts.get(note.name, 0) + 1
            self.first_places.setdefault(note.name, str(place).removeprefix(f"{self.label}, "))

    @property
    def notes(self) -> dict[Note, int]:
        return {note: self.counts[note.name] for note in Note if note.name in self.counts}

    @property
    def has_preference(self) -> bool:
        return self.kept > self.notes.get(Note.EQUAL, 0)

    def refuse_if_unusable(self) -> None:
        if not self.kept:
            raise UsageError(
                f"{self.label}: none of its {self.rows} rows is usable (read as {self.format}).{self.details()}"
            )

    def log(self, opening: str = "") -> None:
        """Logs the report, as a warning if any row has a note."""
        logger.log(
            logging.WARNING if self.counts else logging.INFO, "%s%s: kept %d of %d rows (format: %s).%s",
            opening, self.label, self.kept, self.rows, self.format, self.details(),
        )  # fmt: skip
        for column in self.unused_columns:
            if (name := column.strip().lower()) in MAPPED_VALUES:
                logger.warning(
                    "%s has a column %r, which is not applied. To apply it, set dataset_columns: {%s: %s}. "
                    "To leave it out without this warning, map %s to null.",
                    self.label, column, name, column, name,
                )  # fmt: skip

    def details(self) -> str:
        lines = [f"{count} {note.value} (first: {self.first_places[note.name]})" for note, count in self.notes.items()]
        for kind, names in (("Columns", self.unused_columns), ("Keys of messages", self.unused_keys)):
            if names:
                lines.append(f"{kind} that are not used: {', '.join(map(repr, names))}")
        if self.skips_template:
            lines.append(
                "Its prompts are plain text, so the model's chat template is not applied. "
                "To apply it, map their column to question, as in dataset_columns: {question: prompt}."
            )
        return "".join(f"\n  {line}" for line in lines)
