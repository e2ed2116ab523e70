"""Takes a row's text, and any images, to the token ids of a pair within `max_length`, for each kind of model."""

from dataclasses import replace
from typing import Any, NamedTuple

from PIL.Image import Image
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from dist_pref.data.example import ChatPair, Message, Note, Pair, TextPair, UnusableRow
from dist_pref.data.options import DataOptions
from dist_pref.data.read.images import ImagePrompt, process
from dist_pref.data.read.messages import IMAGE_MARK
from dist_pref.data.tokenize.tokenizer import PairTokenizer
from dist_pref.errors import UsageError

Example = TextPair | ChatPair | Pair


class Encoded(NamedTuple):
    whole: Pair
    # The text from which the processor makes the prompt's inputs; empty without images.
    image_prompt: str = ""


class CausalEncoding:
    processor: ProcessorMixin | None = None
    placeholder: int | None = None  # an image's token

    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: DataOptions) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._tokenise = PairTokenizer(tokenizer, options.chat_template_kwargs)

    def encode(self, example: Example, images: list[Image], notes: set[Note]) -> Encoded:
        if isinstance(example, ChatPair):
            _check_marks(example, 0)
        return Encoded(self._tokenise(example, notes))

    def cut(self, encoded: Encoded) -> Pair:
        return truncate(encoded.whole, self._options.max_length, self._options.truncation_mode)


class EncoderDecoderEncoding(CausalEncoding):
    """The encoder reads the prompt and the decoder writes an answer, each with the tokenizer's own special tokens."""

    def encode(self, example: Example, images: list[Image], notes: set[Note]) -> Encoded:
        if isinstance(example, Pair):
            return super().encode(example, images, notes)
        if isinstance(example, TextPair):
            prompt, answers = self._tokenizer(example.prompt, verbose=False)["input_ids"], list(example[1:])
        else:
            _check_marks(example, 0)
            if any(len(answer) > 1 or "tool_calls" in answer[0] for answer in (example.chosen, example.rejected)):
                raise UsageError("an encoder-decoder's answer must be one turn of text.")
            prompt, answers = self._chat_prompt(example), [example.chosen[0]["content"], example.rejected[0]["content"]]
        answers = [answer.removesuffix(self._tokenizer.eos_token or "") for answer in answers]
        return Encoded(Pair(prompt, *self._tokenizer(text_target=answers, verbose=False)["input_ids"]))

    def cut(self, encoded: Encoded) -> Pair:
        return truncate_apart(encoded.whole, self._options.max_length, self._options.truncation_mode)

    def _chat_prompt(self, pair: ChatPair) -> list[int]:
        is_bare = len(pair.prompt) == 1 and not (pair.template_kwargs or self._options.chat_template_kwargs)
        if is_bare and self._tokenizer.chat_template is None:
            return self._tokenizer(pair.prompt[0]["content"], verbose=False)["input_ids"]
        return self._tokenise.encode([self._tokenise.render(pair.prompt, pair, add_generation_prompt=True)])[0]


class VisionEncoding(CausalEncoding):
    """The template writes a placeholder for each image, which the processor widens to the image's tokens."""

    def __init__(self, processor: ProcessorMixin, options: DataOptions, *, text_is_chat: bool) -> None:
        """Only the template can place an image. With `text_is_chat`, plain rows without one take it too."""
        super().__init__(processor.tokenizer, options)
        self.processor, self._text_is_chat = processor, text_is_chat
        self.placeholder = getattr(processor, "image_token_id", None)
        # In Llama 3.2 Vision, tokens before an image attend to every image, also to those that pad the batch.
        self._needs_one_image = text_is_chat and "cross_attention_mask" in processor.model_input_names
        self._tokenise = PairTokenizer(processor.tokenizer, options.chat_template_kwargs, _PartsTemplate(processor))

    def encode(self, example: Example, images: list[Image], notes: set[Note]) -> Encoded:
        if isinstance(example, TextPair) and (images or self._text_is_chat):
            roles = ("user", "assistant", "assistant")
            prompt, chosen, rejected = ([{"role": r, "content": text}] for r, text in zip(roles, example, strict=True))
            example = ChatPair(prompt, chosen, rejected)
        if self._needs_one_image and len(images) != 1:
            raise UsageError(
                f"the row has {len(images)} images, and this model's logits would then depend on the batch; "
                "give every row exactly one."
            )
        if not images:
            encoded = super().encode(example, images, notes)
            if any(self.placeholder in ids for ids in encoded.whole):
                raise UsageError("the text has an image's placeholder, but the row has no image in a column 'images'.")
            return encoded
        if not isinstance(example, ChatPair):
            raise UsageError("token ids cannot have images; give the prompt and the answers as text or messages.")
        example = _with_marks(example, len(images))
        pair = self._tokenise(example, notes)
        text = self._tokenise.render(example.prompt, example, add_generation_prompt=True)
        widened = process([ImagePrompt(self.processor, text, images)]).per_token[0]["input_ids"].tolist()
        # The prompt's last tokens are not part of the pair's prompt if they merge with an answer's first.
        merged = self._tokenise.encode([text])[0][len(pair.prompt_ids) :]
        end = len(widened) - len(merged)
        if widened[end:] != merged or self.placeholder in pair.chosen_ids + pair.rejected_ids:
            raise UsageError("an image falls among the scored tokens; images belong in the prompt.")
        return Encoded(pair._replace(prompt_ids=widened[:end]), text)

    def cut(self, encoded: Encoded) -> Pair:
        pair = super().cut(encoded)
        if encoded.image_prompt and pair.prompt_ids != encoded.whole.prompt_ids:
            raise UnusableRow(Note.IMAGE_CUT)
        return pair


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


def _with_marks(pair: ChatPair, images: int) -> ChatPair:
    """ShareGPT data marks an image's place with <image>. Without any mark, the images open the first user turn."""
    prompt = [turn | {"content": turn["content"].replace("<image>", IMAGE_MARK)} for turn in pair.prompt]
    if not any(IMAGE_MARK in turn["content"] for turn in prompt):
        first = next((turn for turn in prompt if turn["role"] == "user"), prompt[0])
        first["content"] = IMAGE_MARK * images + first["content"]
    pair = replace(pair, prompt=prompt)
    _check_marks(pair, images)
    return pair


def _check_marks(pair: ChatPair, images: int) -> None:
    if any(IMAGE_MARK in turn["content"] for turn in pair.chosen + pair.rejected):
        raise UsageError("an answer holds an image; images belong in the prompt.")
    if (marks := sum(turn["content"].count(IMAGE_MARK) for turn in pair.prompt)) != images:
        raise UsageError(f"the prompt has a place for {marks} images, but the 'images' column holds {images}.")


def truncate(pair: Pair, max_length: int | None, mode: str) -> Pair:
    prompt, chosen, rejected = pair
    if not prompt:
        raise UnusableRow(Note.NO_PROMPT)
    if not chosen or not rejected:
        raise UnusableRow(Note.NO_ANSWER)
    if max_length is None:
        return pair
    if mode == "keep_start":
        room = max_length - len(prompt)
        if room < 1:
            raise UnusableRow(Note.PROMPT_TOO_LONG)
        return Pair(prompt, chosen[:room], rejected[:room])
    room = max_length - max(len(chosen), len(rejected))
    if room < 1:
        raise UnusableRow(Note.ANSWER_TOO_LONG)
    return Pair(prompt[-room:], chosen, rejected)


def truncate_apart(pair: Pair, max_length: int | None, mode: str) -> Pair:
    """For an encoder-decoder, where the prompt and each answer have `max_length` to themselves."""
    prompt, chosen, rejected = truncate(pair, None, mode)
    if max_length is None:
        return pair
    prompt = prompt[:max_length] if mode == "keep_start" else prompt[-max_length:]
    return Pair(prompt, chosen[:max_length], rejected[:max_length])
