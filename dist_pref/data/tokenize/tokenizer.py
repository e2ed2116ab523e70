"""Turns text or messages into a prompt and answers of token ids."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from transformers import BatchEncoding, PreTrainedTokenizerBase

from dist_pref.data.example import ChatExample, Example, Note, TextExample
from dist_pref.data.read.conversation import shared_length
from dist_pref.data.read.formats import HH_ANSWER, HH_QUESTION
from dist_pref.data.tokenize.boundaries import tokens_before
from dist_pref.data.tokenize.chat import ChatTemplate, Span, split_end, write_chat
from dist_pref.data.tokenize.pieces import tool_names
from dist_pref.data.tokenize.shortening import Shortener, checked_size
from dist_pref.errors import UsageError


def tokenise(tokenizer: PreTrainedTokenizerBase, text: str) -> BatchEncoding:
    """Tokenises the text without adding special tokens."""
    return tokenizer(checked_size(text), add_special_tokens=False, return_attention_mask=False, verbose=False)


class ExampleTokenizer:
    """Tokenises the prompt together with each answer, and ends the prompt at the first token that any answer changes.

    So a token that spans the boundary is scored, and all the answers follow the very same prompt tokens.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: Sequence[int],
        template_kwargs: dict[str, Any],
        shorten: Shortener,
        renderer: Any = None,
        write: Callable[[ChatTemplate, ChatExample, set[Note]], tuple[str, list[list[Span]]]] = write_chat,
    ) -> None:
        """`stop_ids` come from the generation config. A `renderer` replaces the tokenizer's chat template."""
        self._tokenizer, self._shorten, self._write = tokenizer, shorten, write
        # What the tokenizer itself puts before plain text: usually BOS, or nothing.
        framed, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        if not bare:
            raise UsageError(
                f"The tokenizer of {tokenizer.name_or_path}, opened as {type(tokenizer).__name__}, turns text into no "
                "tokens. Save the model's own tokenizer there, with tokenizer.save_pretrained."
            )
        self._opening = framed[: framed.index(bare[0])]
        added = {number: token for token, number in tokenizer.get_added_vocab().items() if token.strip()}
        self._added_ids = set(added)
        stops = dict.fromkeys(filter(None, [tokenizer.eos_token, *map(added.get, stop_ids)]))
        self.template = ChatTemplate(renderer or tokenizer, template_kwargs, tuple(stops), tuple(added.values()))

    def __call__(self, example: TextExample | ChatExample, notes: set[Note]) -> tuple[Example, str]:
        """Returns the tokenised example, and the prompt's text."""
        if self._tokenizer.eos_token is None:
            raise UsageError("the tokenizer has no end token to close the answers with; set its eos_token.")
        if isinstance(example, ChatExample):
            example = self._without_templating(example)
        if isinstance(example, TextExample):
            return self._from_text(example, notes), example.prompt
        prompt, answers = self._write(self.template, example, notes)
        return self._from_spans(prompt, answers).cut_to(None), prompt

    def encode(self, text: str) -> list[int]:
        return tokenise(self._tokenizer, text)["input_ids"]

    def _from_text(self, example: TextExample, notes: set[Note]) -> Example:
        prompt, answers = self._with_prompt_once(example, notes)
        spans, ends = zip(*(self._up_to_end(prompt, answer, notes) for answer in answers), strict=True)
        end_ids = self._tokenizer.convert_tokens_to_ids([end or self._tokenizer.eos_token for end in ends])
        tokens = self._from_spans(prompt, spans)
        has_opening = (tokens.prompt_ids + tokens.answers[0])[: len(self._opening)] == self._opening
        return Example(
            tokens.prompt_ids if has_opening else self._opening + tokens.prompt_ids,
            [[*answer, end] for answer, end in zip(tokens.answers, end_ids, strict=True)],
            tokens.masks and [[*mask, 1] for mask in tokens.masks],
        )

    def _with_prompt_once(self, example: TextExample, notes: set[Note]) -> TextExample:
        """Removes from the answers a repeat of the prompt, or of the template's opening of a reply."""
        (prompt, answers), framing = example, self.template.framing
        header = framing.generation_prompt if framing.generation_prompt.strip() else None
        # An answer may really start with the prompt's words. That is likely for a lone answer, or a one-word prompt.
        is_unmistakable = self._is_templated(prompt) or (len(answers) > 1 and len(prompt.split(maxsplit=1)) > 1)
        if is_unmistakable and all(answer.startswith(prompt) for answer in answers):
            answers = [answer.removeprefix(prompt) for answer in answers]
            notes.add(Note.PROMPT_REPEATED)
        if not header:
            return TextExample(prompt, answers)
        shared = answers[0][: min(shared_length(answers[0], answer) for answer in answers)]
        if shared.startswith(header):
            return TextExample(
                prompt.removesuffix(header) + header, [answer.removeprefix(header) for answer in answers]
            )
        if self._is_templated(shared) and header in shared and prompt.strip() in shared:  # whole conversations
            prompt = shared[: shared.rindex(header) + len(header)]
            return TextExample(prompt, [answer.removeprefix(prompt) for answer in answers])
        closing = framing.after_question.removesuffix(header)
        if closing and self._is_templated(prompt) and prompt.endswith(closing):
            prompt += header
        return TextExample(prompt, answers)

    def _up_to_end(self, prompt: str, answer: str, notes: set[Note]) -> tuple[list[Span], str]:
        """Returns the answer's spans without its final end token, and that token (empty if there is none)."""
        spans, ends = self._replies_within(prompt, answer), self.template.ends
        for index in range(0, len(spans), 2):
            own = spans[index].text
            text, end = split_end(own, ends, notes)
            if index == len(spans) - 1 or own[len(text + end) :].strip():
                if index < len(spans) - 1:
                    notes.add(Note.AFTER_END)
                break
        return [*spans[:index], Span(text, True)], end

    def _replies_within(self, prompt: str, answer: str) -> list[Span]:
        """Splits an answer in plain text into the model's replies, which are scored, and any turns between them."""
        framing = self.template.framing
        if prompt.endswith(HH_ANSWER):
            others = f"({HH_QUESTION}.*?{HH_ANSWER})"
        elif framing.turn_end and framing.generation_prompt.strip() and self._is_templated(prompt):
            others = f"(?<={re.escape(framing.turn_end)})\\s*+(.*?{re.escape(framing.generation_prompt)})"
        else:
            return [Span(answer, True)]
        edges = [0, *(at for match in re.finditer(others, answer, re.DOTALL) for at in match.span(1)), len(answer)]
        return [Span(answer[start:end], index % 2 == 0) for index, (start, end) in enumerate(itertools.pairwise(edges))]

    def skips_template(self, prompt: str) -> bool:
        """Whether a prompt of plain text would reach the model without the chat template that the model has."""
        return bool(self.template.renderer.chat_template) and not self._is_templated(prompt)

    def _is_templated(self, text: str) -> bool:
        return text.lstrip().startswith(self.template.framing.markers)

    def _from_spans(self, prompt: str, answers: Sequence[list[Span]]) -> Example:
        prompt = self._shorten.prompt(prompt)
        alone = self.encode(prompt)
        sides, masks = zip(*(self._side(prompt, self._shorten.spans(spans)) for spans in answers), strict=True)
        split = min(shared_length(alone, side) for side in sides)
        example = Example(alone[:split], [side[split:] for side in sides])
        if all(mask is None for mask in masks):
            return example
        whole = ([1] * len(side) if mask is None else mask for side, mask in zip(sides, masks, strict=True))
        return example._replace(masks=[mask[split:] for mask in whole])

    def _side(self, prompt: str, spans: list[Span]) -> tuple[list[int], list[int] | None]:
        """Returns the tokens of the prompt plus one answer, and their mask, which is None if all are scored."""
        text = "".join([prompt, *(span.text for span in spans)])
        encoded = tokenise(self._tokenizer, text)
        ids = encoded["input_ids"]
        if all(span.is_scored for span in spans):
            return ids, None
        ends = list(itertools.accumulate((len(span.text) for span in spans), initial=len(prompt)))[1:]
        offsets = encoded.encodings[0].offsets if encoded.encodings else []
        mask: list[int] = []
        counts = tokens_before(ends, text, ids, offsets, self.encode, self._added_ids)
        for span, count in zip(spans, counts, strict=True):
            mask += [int(span.is_scored)] * (count - len(mask))
        return ids, mask

    def _without_templating(self, example: ChatExample) -> TextExample | ChatExample:
        """Turns messages that already hold templated text into plain text, so that no template is applied twice."""
        framing, (*system, question) = self.template.framing, example.prompt
        header, closing, text = framing.generation_prompt, framing.after_question.strip(), question["content"]
        is_whole = bool(closing) and text.rstrip().endswith(closing)
        is_unopened = self._is_templated(text) and text.endswith(framing.after_question.removesuffix(header) or "\0")
        is_prefilled = self._is_templated(text) and bool(closing) and closing in text
        if not (is_whole or is_unopened or is_prefilled) or any(turn["role"] != "system" for turn in system):
            answers = [
                [first | {"content": first["content"].rpartition(header)[2]}, *rest]
                if header.strip() and self._is_templated(first["content"])
                else [first, *rest]
                for first, *rest in example.answers
            ]
            return replace(example, answers=answers)

        for instruction in (turn["content"] for turn in reversed(system) if turn["content"].strip() not in text):
            if not self._is_templated(instruction):
                raise UsageError(
                    "the prompt is already templated, but lacks the row's system text; remove one of them."
                )
            text = instruction + text
        kwargs = self.template.for_row(example).kwargs
        lacks_tools = not all(name in text for name in tool_names(kwargs.get("tools") or []))
        has_turns = any(len(answer) > 1 or answer[0].keys() - {"role", "content"} for answer in example.answers)
        if kwargs.keys() - {"tools"} or lacks_tools or has_turns:
            raise UsageError(
                "the prompt is already templated, so tools, chat_template_kwargs and answers of more than text cannot "
                "be applied to it; give the prompt as messages."
            )
        return TextExample(text, [answer[0]["content"] for answer in example.answers])
