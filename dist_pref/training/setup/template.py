"""What `chat_template_path` and `eos_token` do to a tokenizer, and the tokens that a model then lacks."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AddedToken, PreTrainedTokenizerBase, ProcessorMixin

from dist_pref.data.options import DataOptions
from dist_pref.data.tokenize.markers import template_markers
from dist_pref.errors import UsageError, as_usage_error
from dist_pref.models.files import ModelFiles
from dist_pref.models.source import ModelSource

_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")


@dataclass(frozen=True)
class TokenizerEdits:
    chat_template: str | dict[str, str] | None = None
    tokens: list[AddedToken] = field(default_factory=list)
    # The special tokens to set, by role, such as `eos_token`.
    special_tokens: dict[str, str] = field(default_factory=dict)
    stop_tokens: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, options: DataOptions, tokenizer: PreTrainedTokenizerBase) -> "TokenizerEdits":
        with as_usage_error("Cannot read chat_template_path", UnicodeError, UsageError):
            edits = _read_template(options, tokenizer) if options.chat_template_path else cls()
        if (end := options.eos_token) is not None:
            if end not in {*tokenizer.get_vocab(), *map(str, edits.tokens)}:
                raise UsageError(
                    f"eos_token is {end!r}, which is not one token of the tokenizer or of the chat template; "
                    "name the token that ends a reply."
                )
            edits.special_tokens["eos_token"] = end
        if end := edits.special_tokens.get("eos_token"):
            edits.stop_tokens.insert(0, end)
        return edits

    def apply(self, preprocessor: PreTrainedTokenizerBase | ProcessorMixin) -> None:
        tokenizer: Any = preprocessor.tokenizer if isinstance(preprocessor, ProcessorMixin) else preprocessor
        if self.chat_template is not None:
            preprocessor.chat_template = tokenizer.chat_template = self.chat_template
        present = tokenizer.get_added_vocab()
        tokenizer.add_tokens([token for token in self.tokens if token.content not in present])
        if self.special_tokens:
            tokenizer.add_special_tokens(self.special_tokens)


def _read_template(options: DataOptions, tokenizer: PreTrainedTokenizerBase) -> TokenizerEdits:
    path = Path(name := str(options.chat_template_path))
    if path.is_file() or (path.suffix in _TEMPLATE_SUFFIXES and not path.is_dir()):
        return _of_file(path.read_text(encoding="utf-8-sig"), options, tokenizer)
    return _of_model(ModelFiles(name), options, tokenizer)


def _of_file(template: str, options: DataOptions, tokenizer: PreTrainedTokenizerBase) -> TokenizerEdits:
    if not options.add_template_tokens:
        return TokenizerEdits(template)
    (renderer := copy.copy(tokenizer)).chat_template = template
    # A model has learnt its own template's markers, even those that are plain text, such as Zephyr's `<|user|>`.
    known = [*template_markers(tokenizer, options.chat_template_kwargs), *tokenizer.get_added_vocab()]
    markers = template_markers(renderer, options.chat_template_kwargs)
    new = [marker for marker in markers if not any(marker in each for each in known)]
    return TokenizerEdits(template, [AddedToken(each, special=_frames_turns(each), normalized=False) for each in new])


def _frames_turns(marker: str) -> bool:
    """Whether a marker becomes a special token. Decoding may skip those, so markers of reasoning and tools do not."""
    return not any(word in marker.lower() for word in ("think", "tool", "func", "arg", "param"))


def _of_model(files: ModelFiles, options: DataOptions, tokenizer: PreTrainedTokenizerBase) -> TokenizerEdits:
    theirs = files.tokenizer()
    if theirs.chat_template is None:
        raise UsageError(f"the tokenizer of {files.name} has no chat template; name a chat model, or a Jinja file.")
    template = str(theirs.chat_template)
    # That model's other added tokens, such as runs of spaces, would change how plain text is split.
    tokens = [
        token
        for token in theirs.added_tokens_decoder.values()
        if options.add_template_tokens and token.content.strip() and (token.special or token.content in template)
    ]
    roles = ["eos_token", "bos_token"] if "bos_token" in template and not tokenizer.bos_token else ["eos_token"]
    available = {*tokenizer.get_vocab(), *map(str, tokens)}
    stops = theirs.convert_ids_to_tokens(files.listed_stop_ids())
    return TokenizerEdits(
        theirs.chat_template,
        tokens,
        {role: token for role in roles if (token := getattr(theirs, role)) in available},
        [token for token in stops if token in available],
    )


def lacking_tokens(
    tokenizer: PreTrainedTokenizerBase, own: PreTrainedTokenizerBase, source: ModelSource
) -> list[list[int]]:
    """Returns `TokenChanges.new`: the added tokens of `tokenizer` that `source` and its `own` tokenizer lack."""
    known, rows, new = own.get_vocab() | dict(source.learnt_tokens), source.own_vocab_size, []
    for text, token in sorted(tokenizer.get_added_vocab().items(), key=lambda each: each[1]):
        if known.get(text) != token or token >= rows:
            pieces = own.encode(text, add_special_tokens=False, split_special_tokens=True)
            new.append([token, *([piece for piece in pieces if piece < rows] or [0])])
    return new
