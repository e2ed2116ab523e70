"""Tiny vision-language models with their processors, and rows with images."""

import numpy as np
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests import tiny

KINDS = ("llava", "llava_next", "idefics3", "gemma3")
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% for part in m.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.08,
}
SQUARE = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
GRIDS = [[16, 32], [32, 16], [32, 32]]


def save_model(folder, kind, drift=0.0, tied=False):
    marks = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=tiny.make_tokenizer().backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<turn>",
        extra_special_tokens=marks,
    )
    template = {"chat_template": TEMPLATE.replace("PLACEHOLDER", "<boi>" if kind == "gemma3" else "<image>")}
    llava = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1} | template
    text = SIZES | {
        "model_type": "llama",
        "num_key_value_heads": 1,
        "head_dim": 16,
        "vocab_size": 320,
        "pad_token_id": 2,
    }
    vision, keys = SIZES | {"image_size": 16, "patch_size": 8}, {"image_token_index": tokenizer.image_token_id}
    if kind == "llava":
        processor = transformers.LlavaProcessor(transformers.CLIPImageProcessorPil(**SQUARE), tokenizer, **llava)
    elif kind == "llava_next":
        images = transformers.LlavaNextImageProcessorPil(**SQUARE, image_grid_pinpoints=GRIDS)
        processor = transformers.LlavaNextProcessor(images, tokenizer, **llava)
        keys |= {"image_grid_pinpoints": GRIDS}
    elif kind == "idefics3":
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=1, **template)
        keys = {"image_token_id": tokenizer.image_token_id, "scale_factor": 2, "pad_token_id": 2}
    else:
        images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=4, **template)
        text, keys = text | {"model_type": "gemma3_text", "sliding_window": 12}, keys | {"mm_tokens_per_image": 4}
    keys |= {"initializer_range": 0.08, "tie_word_embeddings": tied}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, **keys)
    # Gemma's projector starts at zero, which would hide the images.
    return tiny.save_random(folder, AutoModelForImageTextToText, config, processor, drift + 0.02)


def rows_with_images(folder, counts):
    """A row for each count, with that many images of unequal sizes."""
    rng, rows = np.random.default_rng(0), []
    for number, count in enumerate(counts):
        files = [folder / f"{number}-{index}.png" for index in range(count)]
        for file in files:
            Image.fromarray(rng.integers(256, size=(*rng.integers(12, 40, 2), 3), dtype=np.uint8)).save(file)
        texts = {"prompt": "What is it" + "?" * number, "chosen": "A cat" + "!" * number, "rejected": "No idea"}
        rows.append(texts | {"images": list(map(str, files))})
    return rows


def as_conversation(row):
    return row | {"prompt": [{"role": "user", "content": row["prompt"]}]}
