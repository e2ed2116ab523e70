"""Turns text or messages into one prompt and two answers of token ids."""

import re
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from dist_pref.data.example import ChatPair, Message, Note, Pair, TextPair
from dist_pref.data.read.formats import shared_length
from dist_pref.errors import UsageError


class PairTokenizer:
    """Tokenises prompt and answer together, as the model meets them, and splits where either side leaves the prompt.

    So a token that spans the boundary is scored, and both answers follow the very same prompt tokens.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, template_kwargs: dict[str, Any], template: Any = None
    ) -> None:
        """`template` renders conversations in the tokenizer's place."""
        self._tokenizer, self._template = tokenizer, template or tokenizer
        self._template_kwargs = template_kwargs
        # What the tokenizer itself puts before plain text: usually BOS, or nothing.
        framed, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        self._opening = framed[: framed.index(bare[0])]
        self._turn_ends = tuple(token for token in tokenizer.get_added_vocab() if token.strip())

    def __call__(self, pair: TextPair | ChatPair | Pair, notes: set[Note]) -> Pair:
        if isinstance(pair, Pair):
            return pair
        if self._tokenizer.eos_token is None:
            raise UsageError("the tokenizer has no end token to close the answers with; set its eos_token.")
        prompt, chosen, rejected = self._text_ids(pair) if isinstance(pair, TextPair) else self._chat_ids(pair, notes)
        split = min(shared_length(prompt, chosen), shared_length(prompt, rejected))
        return Pair(prompt[:split], chosen[split:], rejected[split:])

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _text_ids(self, pair: TextPair) -> list[list[int]]:
        end = self._tokenizer.eos_token
        prompt, *sides = self.encode([pair.prompt, *(pair.prompt + answer.removesuffix(end) for answer in pair[1:])])
        opening = [] if prompt[: len(self._opening)] == self._opening else self._opening
        return [opening + prompt, *([*opening, *side, self._tokenizer.eos_token_id] for side in sides)]

    def _chat_ids(self, pair: ChatPair, notes: set[Note]) -> list[list[int]]:
        end = self._tokenizer.eos_token
        prompt = self.render(pair.prompt, pair, add_generation_prompt=True)
        texts = [prompt]
        for answer in (pair.chosen, pair.rejected):
            # The template closes the turn; an end token in the text would make two.
            answer = [*answer[:-1], answer[-1] | {"content": answer[-1]["content"].removesuffix(end)}]
            text = self.render(pair.prompt + answer, pair, add_generation_prompt=False)
            written = text[shared_length(prompt, text) :]
            if any(piece not in text for piece in _pieces(answer)) or not _calls_are_written(answer, written):
                notes.add(Note.TEXT_REMOVED)
            is_closed = end in written or written.rstrip().endswith(self._turn_ends)
            texts.append(text if is_closed else text + end)
        return self.encode(texts)

    def render(self, messages: list[Message], pair: ChatPair, add_generation_prompt: bool) -> str:
        if self._template.chat_template is None:
            raise UsageError(
                "the row has turns or images, but the tokenizer has no chat template; set chat_template_path."
            )
        kwargs = self._template_kwargs | pair.template_kwargs
        if kwargs.get("tools") and "tools" not in self._template.get_chat_template(tools=kwargs["tools"]):
            raise UsageError("the row has tools, but the chat template has no place for them; set chat_template_path.")
        try:
            return self._template.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **kwargs
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise UsageError(f"the chat template refuses the row: {error}") from error


def _pieces(answer: list[Message]) -> list[str]:
    """The stretches of an answer that a template should write out, whatever it does with the think tags."""
    texts = (turn.get(key) for turn in answer for key in ("content", "reasoning_content", "reasoning", "thinking"))
    return [piece.strip() for text in texts if isinstance(text, str) for piece in re.split(r"</?think>", text)]


def _calls_are_written(answer: list[Message], written: str) -> bool:
    calls = (call.get("function") or call for turn in answer for call in turn.get("tool_calls", ()))
    return all(call.get("name", "") in written for call in calls)
