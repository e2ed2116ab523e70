"""What the benchmarks share: model shapes, data, and the line that names the machine."""

import copy
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from benchmarks import images

_LLAMA_3 = {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 8192}
_LLAMA_3 |= {"num_key_value_heads": 8, "intermediate_size": 8192, "tie_word_embeddings": True}
_GEMMA = {"hidden_size": 2560, "intermediate_size": 10240}
_QWEN3_VL_ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
_QWEN3_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096}
# As changes to transformers' defaults.
SHAPES = {
    "1b": _LLAMA_3 | {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32},
    "3b": _LLAMA_3 | {"hidden_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 24},
    "8b": _LLAMA_3
    | {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
    | {"intermediate_size": 14336, "tie_word_embeddings": False},
    "70b": _LLAMA_3
    | {"hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64}
    | {"intermediate_size": 28672, "tie_word_embeddings": False},
    "qwen3-0.6b": {"model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True},
    "qwen3.5-4b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "tie_word_embeddings": True,
    },
    "qwen3.5-9b": {"model_type": "qwen3_5_text"},
    "gemma3-4b": _GEMMA | {"model_type": "gemma3_text", "num_hidden_layers": 34, "sliding_window": 1024},
    "gemma4": _GEMMA | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0},
    "gemma4-e4b": _GEMMA
    | {"model_type": "gemma4_text", "num_hidden_layers": 42, "num_key_value_heads": 2}
    | {"num_kv_shared_layers": 18, "final_logit_softcapping": 30.0},
    "phi4-mini": {"model_type": "phi3", "vocab_size": 200064, "num_attention_heads": 24, "num_key_value_heads": 8}
    | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True, "pad_token_id": None},
    "olmo3-7b": {"model_type": "olmo3", "vocab_size": 100278, "max_position_embeddings": 8192},
    "lfm2-1.2b": {"model_type": "lfm2", "hidden_size": 2048, "num_hidden_layers": 16}
    | {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    # The first 6 of Qwen3-30B-A3B's 48 layers, and 4 of GPT-OSS-20B's 24.
    "qwen3-moe": {"model_type": "qwen3_moe", "num_hidden_layers": 6, "head_dim": 128, "norm_topk_prob": True},
    "gpt-oss": {"model_type": "gpt_oss", "num_hidden_layers": 4, "num_local_experts": 32},
    "smollm3-3b": {"model_type": "smollm3", "pad_token_id": None},
    "ministral3-3b": {"model_type": "ministral3", "hidden_size": 3072, "intermediate_size": 9216}
    | {"num_hidden_layers": 26, "tie_word_embeddings": True},
    "granite-2b": {"model_type": "granite", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 40}
    | {"num_key_value_heads": 8, "vocab_size": 49152, "tie_word_embeddings": True, "logits_scaling": 8.0}
    | {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 1 / 64},
    # The first 2 of Mixtral-8x7B's 32 layers, 6 of GLM-4.7-Flash's 47, and 6 of DeepSeek-V2-Lite's 27.
    "mixtral": {"model_type": "mixtral", "num_hidden_layers": 2},
    "glm4.7-flash": {"model_type": "glm4_moe_lite", "num_hidden_layers": 6},
    "deepseek-v2-lite": {"model_type": "deepseek_v2", "num_hidden_layers": 6, "first_k_dense_replace": 1}
    | {"hidden_size": 2048, "num_attention_heads": 16, "q_lora_rank": None, "intermediate_size": 10944}
    | {"moe_intermediate_size": 1408, "num_experts_per_tok": 6},
    # One dense layer and one with experts, of DeepSeek-V3's 61.
    "deepseek-v3": {"model_type": "deepseek_v3", "num_hidden_layers": 2, "first_k_dense_replace": 1},
    "qwen3-vl-2b": {
        "model_type": "qwen3_vl",
        "tie_word_embeddings": True,
        "text_config": {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "rope_parameters": _QWEN3_VL_ROPE},
        "vision_config": _QWEN3_TOWER | {"out_hidden_size": 2048, "deepstack_visual_indexes": [5, 11, 17]},
    },
    # transformers opens its tokenizer as a byte-level one, so `word_tokenizer` does not work with it.
    "qwen3.5-4b-images": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": {"hidden_size": 2560, "intermediate_size": 9216},
        "vision_config": _QWEN3_TOWER | {"out_hidden_size": 2560},
    },
    # Its patches have 16 pixels a side instead of 14, so that an image has as many tokens as in the other shapes.
    "qwen2.5-vl-3b": {
        "model_type": "qwen2_5_vl",
        "tie_word_embeddings": True,
        "text_config": {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36}
        | {"num_attention_heads": 16, "num_key_value_heads": 2}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}},
        "vision_config": {"hidden_size": 1280, "out_hidden_size": 2048, "patch_size": 16, "window_size": 128},
    },
    "olmo-hybrid-7b": {"model_type": "olmo_hybrid", "pad_token_id": None},
    # The first 7 of Nemotron 3 Nano's 52 layers.
    "nemotron3-nano": {"model_type": "nemotron_h", "hidden_size": 2688, "num_key_value_heads": 2, "mamba_num_heads": 64}
    | {"layers_block_type": ["mamba", "moe", "mamba", "moe", "mamba", "attention", "moe"]}
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5}
    | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    # To try the scripts without a GPU.
    "tiny-vl": {
        "model_type": "qwen3_vl",
        "text_config": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 1008}
        | {"num_attention_heads": 1, "num_key_value_heads": 1, "rope_parameters": _QWEN3_VL_ROPE},
        "vision_config": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "out_hidden_size": 32}
        | {"num_heads": 1, "deepstack_visual_indexes": [0]},
    },
    "tiny": _LLAMA_3
    | {
        "hidden_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 8,
        "intermediate_size": 64,
        "vocab_size": 1000,
    },
}
# In these shapes, each expert's row of a router is multiplied by a log-normal factor with this sigma. On normal inputs,
# 0.5 gives the busiest of 128 experts 4 to 5 times the mean load, and a fifth of them less than a tenth of it.
_ROUTER_SPREADS = {"qwen3-moe-uneven": 0.5}
SHAPES["qwen3-moe-uneven"] = SHAPES["qwen3-moe"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORDS = 1000
# These changes to a shape make it a reward model. The pad token is that of `word_tokenizer`.
AS_REWARD_MODEL = {"num_labels": 1, "pad_token_id": WORDS - 1}


class Finished(Exception):
    """A hook raises it to end a run before the model is saved."""


def describe_machine() -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers", "trl"))
    return f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}; {packages}"


def word_tokenizer() -> PreTrainedTokenizerFast:
    """One token a word, so that text has exactly the lengths drawn."""
    tokenizer = Tokenizer(
        models.WordLevel(
            {f"w{index}": index for index in range(WORDS - 2)} | {"<end>": WORDS - 2, "<pad>": WORDS - 1}, "w0"
        )
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<pad>")


def has_tower(shape: str) -> bool:
    return "vision_config" in SHAPES[shape]


def config_of(shape: str, **changes: object) -> PreTrainedConfig:
    """The `changes` are to the language model."""
    keys = copy.deepcopy(SHAPES[shape])
    keys.get("text_config", keys).update(changes)
    return AutoConfig.for_model(**keys)


def random_model(config: PreTrainedConfig) -> PreTrainedModel:
    kind = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    kind = AutoModelForSequenceClassification if config.num_labels == 1 else kind
    return kind.from_config(config, dtype=torch.bfloat16)


def save_random_model(shape: str, tokenizer: PreTrainedTokenizerBase, folder: Path, **changes: object) -> None:
    torch.manual_seed(0)
    special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config, preprocessor = config_of(shape, **changes, **special), tokenizer
    if has_tower(shape):
        preprocessor = images.processor_with(tokenizer)
        config.update({key: tokenizer.convert_tokens_to_ids(token) for key, token in images.TOKENS.items()})
        config.text_config.vocab_size = max(config.text_config.vocab_size, len(tokenizer))
    with torch.device(DEVICE):
        model = random_model(config)
        for name, weight in model.state_dict().items():
            if shape in _ROUTER_SPREADS and name.endswith("mlp.gate.weight"):
                weight *= torch.empty(len(weight), 1).log_normal_(0, _ROUTER_SPREADS[shape])
        model.save_pretrained(folder)
    preprocessor.save_pretrained(folder)


def long_pair(length: float, seed: int) -> dict[str, list[int]]:
    """Two sequences of `length` x 1024 tokens, of which 15/16 are their prompt."""
    rng, answer = np.random.default_rng(seed), int(length * 64)
    sizes = {"prompt_ids": 15 * answer, "chosen_ids": answer, "rejected_ids": answer}
    return {column: rng.integers(WORDS - 2, size=size).tolist() for column, size in sizes.items()}


def milliseconds(run: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def limit_gpu(gib: float | None) -> None:
    """Lets a larger GPU play a smaller one. A GPU that is no larger is used whole."""
    if gib and DEVICE == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, gib * 2**30 / torch.cuda.mem_get_info()[1]))


def take_peak_gib() -> float:
    """The most GPU memory allocated since the last call."""
    if DEVICE == "cpu":
        return float("nan")
    peak = torch.cuda.max_memory_allocated() / 2**30
    torch.cuda.reset_peak_memory_stats()
    return peak
