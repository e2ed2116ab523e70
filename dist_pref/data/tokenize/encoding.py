"""Turns a row's text and images into an example of at most `max_length` tokens. Each kind of model has a class."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

from PIL.Image import Image
from torch import is_tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from dist_pref.data.example import ChatExample, Example, Message, Note, TextExample, UnusableRow, has_calls
from dist_pref.data.read.formats import AnyExample
from dist_pref.data.read.images import ImagePrompt, process
from dist_pref.data.read.messages import IMAGE_MARK
from dist_pref.data.tokenize.chat import split_end, write_chat, write_whole_chats
from dist_pref.data.tokenize.shortening import Shortener, checked_size
from dist_pref.data.tokenize.template_source import check_kwargs
from dist_pref.data.tokenize.tokenizer import ExampleTokenizer, tokenise
from dist_pref.errors import UsageError


class TokenSettings(NamedTuple):
    """Everything other than the tokenizer that affects a row's tokens."""

    max_length: int | None
    truncation_mode: str
    template_kwargs: dict[str, Any]
    stop_ids: list[int]


class Encoded(NamedTuple):
    whole: Example
    # The text from which the processor makes the prompt's inputs; empty without images.
    image_prompt: str = ""
    pixels: int = 0  # as in `Lengths`


class CausalEncoding:
    processor: ProcessorMixin | None = None
    placeholder: int | None = None  # an image's token
    _write_chat = staticmethod(write_chat)

    def __init__(self, tokenizer: PreTrainedTokenizerBase, settings: TokenSettings, renderer: Any = None) -> None:
        self._tokenizer, self.settings = tokenizer, settings
        self._shorten = Shortener(self._count_tokens, settings.max_length, settings.truncation_mode == "keep_end")
        self._tokenise = ExampleTokenizer(
            tokenizer, settings.stop_ids, settings.template_kwargs, self._shorten, renderer, self._write_chat
        )

    def check_template_kwargs(self, own: dict[str, Any]) -> None:
        """Refuses a key that the template never reads, among the config's and a row's `own`."""
        check_kwargs(self.settings.template_kwargs | own, self._tokenise.template.renderer.chat_template)

    def render(self, example: ChatExample, turns: list[Message]) -> str:
        return self._tokenise.template.for_row(example).render(turns)

    def skips_template(self, example: AnyExample) -> bool:
        return isinstance(example, TextExample) and self._tokenise.skips_template(example.prompt)

    def _count_tokens(self, text: str) -> int:
        return len(tokenise(self._tokenizer, text)["input_ids"])

    def encode(self, example: AnyExample, images: list[Image], notes: set[Note]) -> Encoded:
        if isinstance(example, Example):
            return Encoded(example)
        if isinstance(example, ChatExample):
            _check_marks(example, 0)
        return Encoded(self._tokenise(example, notes)[0])

    def prompt_ids(self, example: TextExample | ChatExample) -> list[int]:
        """Returns the tokens that the model is given to generate an answer. The example's answers must be empty."""
        tokens, text = self._tokenise(example, set())
        # The example's prompt lacks any last tokens that merge with what the template writes next.
        whole = self._tokenise.encode(text)
        return whole if whole[: len(tokens.prompt_ids)] == tokens.prompt_ids else tokens.prompt_ids

    def without_ends(self, example: Example, unfinished: list[bool]) -> Example:
        """Removes the end token that `encode` gave each unfinished answer, and any space after that token."""
        answers = [list(answer) for answer in example.answers]
        for answer in itertools.compress(answers, unfinished):
            while answer and not self._tokenizer.decode(answer.pop()).strip():
                pass
        masks = example.masks and [mask[: len(ids)] for mask, ids in zip(example.masks, answers, strict=True)]
        return example._replace(answers=answers, masks=masks).cut_to(None)

    def cut(self, encoded: Encoded) -> Example:
        example, limit = _check_parts(encoded.whole), self.settings.max_length
        if limit is None:
            return example
        if self.settings.truncation_mode == "keep_start":
            if not all((example := example.cut_to(max(limit - len(example.prompt_ids), 0))).answers):
                raise UnusableRow(Note.PROMPT_TOO_LONG)
            return example
        if (room := limit - max(map(len, example.answers))) < 1:
            raise UnusableRow(Note.ANSWER_TOO_LONG)
        return example._replace(prompt_ids=example.prompt_ids[-room:])


class RewardEncoding(CausalEncoding):
    """A reward is read at a sequence's end, so a sequence must end as it will when the model is used."""

    _write_chat = staticmethod(write_whole_chats)

    def without_ends(self, example: Example, unfinished: list[bool]) -> Example:
        return example


class EncoderDecoderEncoding(CausalEncoding):
    """The encoder reads the prompt and the decoder writes an answer, each with the tokenizer's own special tokens."""

    def encode(self, example: AnyExample, images: list[Image], notes: set[Note]) -> Encoded:
        if isinstance(example, Example):
            return Encoded(example)
        if isinstance(example, TextExample):
            prompt, answers = self._plain_prompt(example.prompt), example.answers
        else:
            _check_marks(example, 0)
            if any(len(answer) > 1 or has_calls(answer[0]) for answer in example.answers):
                raise UsageError("an encoder-decoder's answer must be one turn of text.")
            prompt, answers = self._chat_prompt(example), [answer[0]["content"] for answer in example.answers]
        ends = list(filter(None, [self._tokenizer.eos_token]))
        texts = (checked_size(self._shorten.answer(split_end(answer, ends, notes)[0])) for answer in answers)
        ids = [self._tokenizer(text_target=text, verbose=False)["input_ids"] for text in texts]
        return Encoded(Example(prompt, ids))

    def prompt_ids(self, example: TextExample | ChatExample) -> list[int]:
        return self.encode(example, [], set()).whole.prompt_ids

    def cut(self, encoded: Encoded) -> Example:
        """`max_length` applies to the prompt and to each answer separately."""
        example, limit = _check_parts(encoded.whole), self.settings.max_length
        if limit is None:
            return example
        kept = slice(limit) if self.settings.truncation_mode == "keep_start" else slice(-limit, None)
        return _check_parts(example._replace(prompt_ids=example.prompt_ids[kept]).cut_to(limit))

    def _chat_prompt(self, example: ChatExample) -> list[int]:
        template = self._tokenise.template.for_row(example)
        if len(example.prompt) == 1 and not template.kwargs and self._tokenizer.chat_template is None:
            return self._plain_prompt(example.prompt[0]["content"])
        return self._tokenise.encode(self._shorten.prompt(template.render(example.prompt, for_generation=True)))

    def _plain_prompt(self, text: str) -> list[int]:
        return self._tokenizer(checked_size(self._shorten.prompt(text)), verbose=False)["input_ids"]


class VisionEncoding(CausalEncoding):
    """The template writes a placeholder for each image, which the processor expands to the image's tokens."""

    def __init__(self, processor: ProcessorMixin, settings: TokenSettings, *, text_is_chat: bool) -> None:
        """Only the chat template can place an image. With `text_is_chat`, rows without images go through it too."""
        super().__init__(processor.tokenizer, settings, _PartsTemplate(processor))
        self.processor, self._text_is_chat = processor, text_is_chat
        self.placeholder = getattr(processor, "image_token_id", None)
        # In Llama 3.2 Vision, tokens before an image attend to every image, also to those that pad the batch.
        self._needs_one_image = text_is_chat and "cross_attention_mask" in processor.model_input_names

    def encode(self, example: AnyExample, images: list[Image], notes: set[Note]) -> Encoded:
        if isinstance(example, TextExample) and (images or self._text_is_chat):
            answers = [[{"role": "assistant", "content": answer}] for answer in example.answers]
            example = ChatExample([{"role": "user", "content": example.prompt}], answers)
        if self._needs_one_image and len(images) != 1:
            raise UsageError(
                f"the row has {len(images)} images, and this model's logits would then depend on the batch; "
                "give every row exactly one."
            )
        if not images:
            encoded = super().encode(example, images, notes)
            if any(self.placeholder in ids for ids in (encoded.whole.prompt_ids, *encoded.whole.answers)):
                raise UsageError("the text has an image's placeholder, but the row has no image in a column 'images'.")
            return encoded
        if not isinstance(example, ChatExample):
            raise UsageError("token ids cannot have images; give the prompt and the answers as text or messages.")
        tokens, text = self._tokenise(_with_marks(example, len(images)), notes)
        if IMAGE_MARK in text:
            raise UsageError("the prompt is already templated, so its images have no place; give it as messages.")
        if self._shorten.prompt(text) != text:
            raise UnusableRow(Note.IMAGE_CUT if self._shorten.keeps_prompts_end else Note.PROMPT_TOO_LONG)
        (per_token,), others = process([ImagePrompt(self.processor, text, images)])
        widened = per_token["input_ids"].tolist()
        # The prompt's last tokens are not part of the example's prompt if they merge with an answer's first.
        merged = self._tokenise.encode(text)[len(tokens.prompt_ids) :]
        end = len(widened) - len(merged)
        if widened[end:] != merged or any(self.placeholder in answer for answer in tokens.answers):
            raise UsageError("an image falls among the scored tokens; images belong in the prompt.")
        pixels = others.get("pixel_values")
        return Encoded(tokens._replace(prompt_ids=widened[:end]), text, pixels.numel() if is_tensor(pixels) else 0)

    def cut(self, encoded: Encoded) -> Example:
        example = super().cut(encoded)
        if encoded.image_prompt and example.prompt_ids != encoded.whole.prompt_ids:
            raise UnusableRow(Note.IMAGE_CUT)
        return example


class _PartsTemplate:
    """A processor's chat template, which takes each turn's content as a list of parts."""

    def __init__(self, processor: ProcessorMixin) -> None:
        self._processor = processor
        self.chat_template = processor.chat_template

    def get_chat_template(self, **_: Any) -> str:
        return str(self.chat_template)

    def apply_chat_template(self, messages: list[Message], **kwargs: Any) -> str:
        def parts(content: str) -> list[dict[str, str]]:
            first, *rest = ({"type": "text", "text": text} for text in content.split(IMAGE_MARK))
            every = [first, *(part for text in rest for part in ({"type": "image"}, text))]
            return [part for part in every if part.get("text") != ""] or [first]

        return self._processor.apply_chat_template([m | {"content": parts(m["content"])} for m in messages], **kwargs)


def _with_marks(example: ChatExample, images: int) -> ChatExample:
    """ShareGPT data marks an image's place with <image>. Without any mark, the images open the first user turn."""
    prompt = [turn | {"content": turn["content"].replace("<image>", IMAGE_MARK)} for turn in example.prompt]
    if not any(IMAGE_MARK in turn["content"] for turn in prompt):
        first = next((turn for turn in prompt if turn["role"] == "user"), prompt[0])
        first["content"] = IMAGE_MARK * images + first["content"]
    example = replace(example, prompt=prompt)
    _check_marks(example, images)
    return example


def _check_marks(example: ChatExample, images: int) -> None:
    if any(IMAGE_MARK in turn["content"] for answer in example.answers for turn in answer):
        raise UsageError("an answer holds an image; images belong in the prompt.")
    if (marks := sum(turn["content"].count(IMAGE_MARK) for turn in example.prompt)) != images:
        raise UsageError(f"the prompt has a place for {marks} images, but the 'images' column holds {images}.")


def _check_parts(example: Example) -> Example:
    if not example.prompt_ids:
        raise UnusableRow(Note.NO_PROMPT)
    if not all(example.answers):
        raise UnusableRow(Note.NO_ANSWER)
    return example
