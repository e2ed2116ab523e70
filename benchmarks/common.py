"""What the benchmarks share: model shapes, and the line that names the machine."""

from importlib.metadata import version
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerBase

_LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "intermediate_size": 8192, "tie_word_embeddings": True}
SHAPES = {
    "1b": _LLAMA_3 | {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32},
    "3b": _LLAMA_3 | {"hidden_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 24},
    # To try the scripts without a GPU.
    "tiny": _LLAMA_3
    | {
        "hidden_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 8,
        "intermediate_size": 64,
        "vocab_size": 1000,
    },
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def describe_machine() -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers", "trl"))
    return f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}; {packages}"


def save_random_llama(shape: str, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    torch.manual_seed(0)
    special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    with torch.device(DEVICE):
        config = LlamaConfig(**SHAPES[shape], **special, max_position_embeddings=8192)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
