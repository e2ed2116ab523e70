"""The models and data of the whole-step benchmark, and the work that a step takes."""

import itertools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import images
from benchmarks.common import WORDS, config_of, has_tower, random_model
from dist_pref import Config
from dist_pref.models.fuse.graphs import MAX_GRAPHED_TOKENS
from dist_pref.training.setup.data import train_sources
from dist_pref.training.setup.inputs import Inputs

PAIRS, TIMED, MAX_LENGTH = 8, 10, 2048
# Steps drawn before the timed ones.
_PASSED_OVER = 4
# The median and the log-normal sigma of prompt lengths, then of answer lengths.
MIXES = {"chat": ((110, 0.9), (230, 0.7)), "long-prompt": ((600, 0.4), (110, 0.7))}
# Its longest prompt and answer together fit the 8192 positions of Llama 3.
REASONING, _REASONING_LAWS, _LONGEST_REASONING = "reasoning", ((200, 0.6), (5000, 0.3)), 7000

# A pair's prompt, chosen and rejected words. Each answer also gets an end token.
Words = list[np.ndarray]


class Case(NamedTuple):
    shape: str
    dtype: str
    lora: bool = False
    rehearsed_layers: int = 2  # enough to have one of each type
    with_liger: bool = True  # for TRL. It does nothing in a family for which Liger has no kernels.
    layer_memory_gib: float | None = None
    pairs: int = PAIRS  # of a step
    batch_size: int = PAIRS  # the recipe's. The peers that are at their best take up to `PAIRS` at once.
    max_length: int = MAX_LENGTH
    in_4_bits: bool = False
    lora_dropout: float = 0.0
    dora: bool = False
    is_reward: bool = False

    @property
    def has_images(self) -> bool:
        return has_tower(self.shape)


CASES = {
    "1b": Case("1b", "float32"),
    "3b": Case("3b", "bfloat16"),
    "3b-float32": Case("3b", "float32"),
    "3b-lora": Case("3b", "bfloat16", lora=True),
    "3b-dropout": Case("3b", "bfloat16", lora=True, lora_dropout=0.05),
    "3b-dora": Case("3b", "bfloat16", lora=True, dora=True),
    "3b-dora-dropout": Case("3b", "bfloat16", lora=True, lora_dropout=0.05, dora=True),
    "3b-reward": Case("3b", "bfloat16", is_reward=True),
    "8b-lora": Case("8b", "bfloat16", lora=True),
    "8b-qlora": Case("8b", "bfloat16", lora=True, in_4_bits=True),
    "qwen3-0.6b": Case("qwen3-0.6b", "bfloat16"),
    "qwen3.5-4b": Case("qwen3.5-4b", "bfloat16", rehearsed_layers=4),
    "qwen3.5-9b-lora": Case("qwen3.5-9b", "bfloat16", lora=True, rehearsed_layers=4),
    "gemma3-4b": Case("gemma3-4b", "bfloat16", rehearsed_layers=6),
    "gemma4": Case("gemma4", "bfloat16", rehearsed_layers=6),
    "qwen3-moe": Case("qwen3-moe", "bfloat16"),
    "qwen3-moe-uneven": Case("qwen3-moe-uneven", "bfloat16"),
    "gpt-oss": Case("gpt-oss", "bfloat16"),
    "smollm3-3b": Case("smollm3-3b", "bfloat16", rehearsed_layers=4),
    "ministral3-3b": Case("ministral3-3b", "bfloat16"),
    "granite-2b": Case("granite-2b", "bfloat16"),
    "phi4-mini": Case("phi4-mini", "bfloat16"),
    "olmo3-7b-lora": Case("olmo3-7b", "bfloat16", lora=True, rehearsed_layers=4),
    "lfm2-1.2b": Case("lfm2-1.2b", "bfloat16", rehearsed_layers=3),
    "mixtral": Case("mixtral", "bfloat16", rehearsed_layers=1, with_liger=False),
    "glm4.7-flash": Case("glm4.7-flash", "bfloat16"),
    "deepseek-v2-lite": Case("deepseek-v2-lite", "bfloat16"),
    "deepseek-v3-lora": Case("deepseek-v3", "bfloat16", lora=True),
    "qwen3-vl-2b": Case("qwen3-vl-2b", "bfloat16", rehearsed_layers=3),
    "qwen2.5-vl-3b": Case("qwen2.5-vl-3b", "bfloat16"),
    "olmo-hybrid-7b-lora": Case("olmo-hybrid-7b", "bfloat16", lora=True, rehearsed_layers=4),
    "nemotron3-nano": Case("nemotron3-nano", "bfloat16", rehearsed_layers=7),
    "tiny": Case("tiny", "float32"),
    "tiny-lora": Case("tiny", "bfloat16", lora=True),
    "tiny-dora-dropout": Case("tiny", "bfloat16", lora=True, lora_dropout=0.05, dora=True),
    "tiny-reward": Case("tiny", "bfloat16", is_reward=True),
    "tiny-vl": Case("tiny-vl", "float32", rehearsed_layers=1),
}


def lengths_in(file: str, tokenizer: str, max_length: int | None) -> np.ndarray:
    """[pairs, 3]: the tokens of each prompt, chosen answer and rejected answer."""
    inputs = Inputs.resolve(Config(model_name_or_path=tokenizer, dataset_name=file, max_length=max_length))
    given = inputs.prepare(train_sources(inputs.config)).lengths
    return np.column_stack([given.prompts, given.answers.at(0), given.answers.at(1)])


def draw_pairs(data: str, tokenizer: str, per_step: int = PAIRS) -> list[Words]:
    """A file gives only its lengths, so that the trainers' ways of tokenising do not count."""
    rng, count = np.random.default_rng(0), per_step * (_PASSED_OVER + TIMED)

    def words(length: int, part: int) -> np.ndarray:
        return (rng.integers(3, WORDS, length) - 3)[: length - (part > 0)]

    def draw(part: int) -> np.ndarray:
        median, sigma = MIXES.get(data, _REASONING_LAWS)[part > 0]
        longest = _LONGEST_REASONING if data == REASONING and part > 0 else 1000
        return words(int(np.clip(rng.lognormal(np.log(median), sigma), 4, longest)), part)

    if data in (*MIXES, REASONING):
        drawn = [[draw(part) for part in range(3)] for _ in range(count)]
    else:
        lengths = np.resize(lengths_in(data, tokenizer, MAX_LENGTH), (count, 3))
        drawn = [[words(length, part) for part, length in enumerate(pair)] for pair in lengths]
    return drawn[per_step * _PASSED_OVER :]


def grouped_by_length(pairs: list[Words]) -> list[Words]:
    """The best that grouping could do. The longest come first, so that the others reuse their memory."""
    return sorted(pairs, key=lambda pair: len(pair[0]) + max(map(len, pair[1:])), reverse=True)


def warm_up(data: list[list[Words]], per_step: int) -> list[Words]:
    """A small step twice, since wrappers plan from the first steps. Then each data's largest, in rising order."""

    def tokens(step: list[Words]) -> int:
        return lengths_by_step(step, per_step).sum()

    steps = [[pairs[first : first + per_step] for first in range(0, len(pairs), per_step)] for pairs in data]
    largest = sorted((max(own, key=tokens) for own in steps), key=tokens)
    return [pair for step in [min(steps[0], key=tokens)] * 2 + largest for pair in step]


def like_short_steps(pairs: list[Words], per_step: int) -> list[Words]:
    """Steps with as many tokens as the short ones, of which more are prompt, so that the head meets other shapes."""
    is_short = lengths_by_step(pairs, per_step).sum((1, 2)) <= MAX_GRAPHED_TOKENS
    short = itertools.compress(pairs, is_short.repeat(per_step))
    return [
        [np.append(prompt, chosen[1:2]), np.delete(chosen, np.s_[1:2]), rejected] for prompt, chosen, rejected in short
    ]


def write_pairs(pairs: list[Words], file: Path) -> Path:
    with file.open("w") as stream:
        for index, pair in enumerate(pairs):
            texts = ("".join(f" w{word}" for word in part[part >= 0]) for part in pair)
            row = dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))
            if pair[0][0] < 0:  # as `images.with_images` marks an image
                roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
                row = {column: [{"role": role, "content": row[column]}] for column, role in roles.items()}
                row["images"] = [images.write_image(pair[0], file.with_name(f"{index}.jpg"))]
            print(json.dumps(row), file=stream)
    return file


def lengths_by_step(pairs: list[Words], per_step: int) -> np.ndarray:
    """[steps, pairs, 3], in tokens."""
    lengths = np.array([list(map(len, pair)) for pair in pairs]) + np.array([0, 1, 1])
    return lengths.reshape(-1, per_step, 3)


def matmul_flops(case: Case, lengths: np.ndarray) -> float:
    """Of the matmuls that the real tokens need, each prompt once. Attention, recomputation and towers are left out."""
    with torch.device("meta"):
        model = random_model(config_of(case.shape))
    config = model.config.get_text_config()
    sizes = {
        name: weight[0].numel() * config.num_experts_per_tok if weight.ndim == 3 else weight.numel()
        for name, weight in model.get_decoder().layers.named_parameters()
        if weight.ndim > 1 and "bias" not in name and "conv" not in name
    }
    # Only scored tokens need the last layer's output projection and MLP, unless the balancing loss reads its router.
    endings = ("mlp.", "self_attn.o_proj.", "mixer.gate.", "mixer.experts.", "mixer.shared_experts.")
    endings = () if hasattr(config, "router_aux_loss_coef") else endings
    last = tuple(f"{config.num_hidden_layers - 1}.{ending}" for ending in endings)
    layers, ending = sum(sizes.values()), sum(size for name, size in sizes.items() if name.startswith(last))
    # A reward model reads one token of each answer, and its head is tiny.
    at_end = 0 if case.is_reward else (ending + model.lm_head.weight.numel()) * lengths[..., 1:].sum()
    # Forward and the gradient of the inputs, and perhaps the reference and the gradient of the weights.
    passes = 2 + (not case.is_reward) + (not case.lora)
    return 2 * passes * ((layers - ending) * lengths.sum() + at_end)
