"""The keys that say what the data is and how it becomes tokens."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from dist_pref.common.options import Options
from dist_pref.errors import UsageError

DatasetName = Annotated[str, Field(min_length=1), AfterValidator(os.path.expanduser)]


class DatasetEntry(Options):
    """One source of a mixture, or one evaluation set. All its keys but the last three are TRL's."""

    path: DatasetName
    name: str | None = None
    split: str | None = None
    fraction: float | None = Field(default=None, ge=0)
    columns: list[str] | None = None
    dataset_columns: dict[str, str | None] | None = None
    # As in the alignment handbook: the fraction of the source's rows to draw at random, and the seed of that draw.
    weight: float = Field(default=1.0, gt=0, le=1)
    seed: int = Field(default=0, ge=0)

    def __init__(self, **keys: Any) -> None:
        theirs = [key for key in keys if str(key).startswith(("type", "field_", "message_", "roles"))]
        if theirs:
            raise UsageError(
                f"Remove {', '.join(theirs)} from the dataset's entry: its format is recognised from its columns, "
                "and dataset_columns renames those."
            )
        super().__init__(**keys)

    @model_validator(mode="after")
    def _check_draw(self) -> Self:
        if self.seed and self.weight == 1:
            raise UsageError(f"The seed of {self.path} has no effect without a weight below 1; remove it.")
        return self


_Entry = Annotated[DatasetEntry, BeforeValidator(lambda value: {"path": value} if isinstance(value, str) else value)]
_OneOrNamed = Annotated[
    Annotated[DatasetName, Tag("one")] | Annotated[dict[str, _Entry], Field(min_length=1), Tag("named")],
    Discriminator(lambda value: "named" if isinstance(value, dict) else "one"),
]
_Limit = Annotated[
    Annotated[int, Field(ge=2), Tag("tokens")] | Annotated[Literal["auto"], Tag("auto")],
    Discriminator(lambda value: "auto" if value == "auto" else "tokens"),
]


class DataOptions(Options):
    """Data"""

    dataset_name: DatasetName | None = None
    """The training data: a file, a folder or a hub name."""
    dataset_config: str | None = None
    """The subset of a hub or folder dataset."""
    dataset_train_split: str = "train"
    """The split to train on. A single file has one split, `train`. Slices such as `train[:90%]` work."""
    datasets: list[_Entry] | None = Field(default=None, min_length=1)
    """A mixture of datasets, in place of `dataset_name`. Each entry has a `path`, and may have a `name`, `split`,
    `fraction`, `weight`, `seed`, `columns` and `dataset_columns`."""
    dataset_columns: dict[str, str | None] = {}
    """Maps dist_pref's column names to those of your data, as in `{prompt: problem, chosen: good, rejected: bad}`."""
    eval_dataset_name: _OneOrNamed | None = None
    """The data to evaluate on, if it is not a split of `dataset_name`. To log several sets separately, name each:
    `{chat: chat.jsonl, code: {path: code, split: test}}`."""
    dataset_test_split: str | None = None
    """The split to evaluate on. If unset: `test`, or else the evaluation data's only split."""
    test_split_size: float | None = Field(default=None, gt=0)
    """How much of the training data to hold out for evaluation: a fraction below 1, or else a number of rows. Rows with
    the same prompt stay together."""
    max_length: _Limit | None = "auto"
    """The most tokens in a prompt plus one answer. `null` is no limit. `auto` is the model's context length, and also
    splits a micro-batch of long rows to bound its memory."""
    truncation_mode: Literal["keep_start", "keep_end"] = "keep_start"
    """`keep_start` cuts each answer's end; `keep_end` cuts the prompt's start."""
    chat_template_path: str | None = None
    """A chat template to use in place of the tokenizer's: a Jinja file, or the name or folder of a chat model. A chat
    model also supplies its special tokens and its end token."""
    add_template_tokens: bool = True
    """Add the markers of `chat_template_path` to the vocabulary if they are missing. If false, they stay text."""
    eos_token: str | None = None
    """The token that ends an answer, and at which the saved model stops. If unset: the tokenizer's end token."""
    chat_template_kwargs: dict[str, Any] = {}
    """Arguments for the chat template. A row's own `chat_template_kwargs` override these. A key that the template never
    reads is refused."""
    dataset_num_proc: int | None = Field(default=None, ge=1)
    """The number of processes that tokenise. If unset: the node's spare cores, unless the data is small."""
    streaming: bool = False
    """Read and tokenise the data as training goes, and keep none of it on disk. It needs `max_steps`."""
    streaming_buffer_size: int = Field(default=10_000, ge=1)
    """The number of rows of a stream that are read and shuffled at a time."""

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        self.refuse_without("streaming", "streaming_buffer_size")
        if not self.add_template_tokens and not self.chat_template_path:
            raise UsageError("add_template_tokens has no effect without chat_template_path; remove it.")
        if self.datasets:
            self._check_mixture(self.datasets)
        named = self.eval_dataset_name.values() if isinstance(self.eval_dataset_name, dict) else ()
        if self.streaming and any(entry.weight < 1 for entry in (*(self.datasets or ()), *named)):
            raise UsageError("A stream's length is unknown, so an entry takes no weight; slice its split.")
        if self.test_split_size:
            self._check_test_split_size(self.test_split_size)
        if isinstance(self.eval_dataset_name, dict):
            if any(entry.fraction is not None for entry in self.eval_dataset_name.values()):
                raise UsageError("An evaluation set takes no fraction; slice its split, as in test[:10%].")
            if "" in self.eval_dataset_name:
                raise UsageError("A set of eval_dataset_name has an empty name; give it one.")
        return self

    def _check_mixture(self, entries: list[DatasetEntry]) -> None:
        for key in ("dataset_name", "dataset_config", "dataset_train_split"):
            if self.is_changed(key):
                raise UsageError(f"{key} has no effect beside datasets; give each entry its path, name and split.")
        fractions = [entry.fraction for entry in entries if entry.fraction is not None]
        if fractions and not any(fractions):
            raise UsageError("Every fraction of datasets is 0; give at least one entry a share.")
        if 0 < len(fractions) < len(entries):
            raise UsageError("Some entries of datasets have a fraction and some have none; give one to all, or none.")
        if any(fractions) and self.streaming:
            raise UsageError("A stream's length is unknown, so datasets takes no fraction; slice each entry's split.")

    def _check_test_split_size(self, size: float) -> None:
        if size > 1 and not size.is_integer():
            raise UsageError(f"test_split_size is {size}; give a fraction below 1, or a whole number of rows.")
        if self.streaming:
            raise UsageError("test_split_size needs all the data at the start; remove it, or streaming.")
        has_other_split = self.dataset_test_split not in (None, "test") and not self.eval_dataset_name
        if has_other_split or isinstance(self.eval_dataset_name, str):
            raise UsageError(
                "test_split_size makes the evaluation set, and the config names another. Remove one, or give the "
                "other a name, as in eval_dataset_name: {other: other.jsonl}."
            )
