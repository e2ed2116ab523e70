"""The keys that say what the data is and how it becomes tokens."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from dist_pref.options import Options


class DataOptions(Options):
    """Data"""

    dataset_name: str | None = Field(default=None, min_length=1)
    """A file, a folder or a hub name."""
    dataset_config: str | None = None
    """The subset of a hub or folder dataset."""
    dataset_train_split: str = "train"
    """The split to train on. A file is one split, `train`; slices such as `train[:90%]` work."""
    eval_dataset_name: str | None = Field(default=None, min_length=1)
    """The data to evaluate on, if it is not a split of `dataset_name`."""
    dataset_test_split: str | None = None
    """The split to evaluate on. If unset: `test`, or else the evaluation data's only split."""
    max_length: int | None = Field(default=1024, ge=2)
    """The most tokens in a prompt plus one answer; `null` for no limit."""
    truncation_mode: Literal["keep_start", "keep_end"] = "keep_start"
    """`keep_start` cuts each answer's end; `keep_end` cuts the prompt's start."""
    chat_template_path: str | None = None
    """A Jinja file to use, and save, in place of the tokenizer's chat template."""
    chat_template_kwargs: dict[str, Any] = {}
    """Passed to the chat template. A row's own `chat_template_kwargs` override these."""
    dataset_num_proc: int | None = Field(default=None, ge=1)
    """Processes for tokenising."""
    streaming: bool = False
    """Read and tokenise the data as training goes, and keep none of it on disk. It needs `max_steps`."""
    streaming_buffer_size: int = Field(default=10_000, ge=1)
    """A stream is read, and shuffled, in windows of this many pairs."""

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        self.refuse_without("streaming", "streaming_buffer_size")
        return self
