"""The smallest card on which `dist-pref estimate` says that each model trains. It needs no GPU.

python -m benchmarks.cards
"""

import argparse
import tempfile
from typing import Any

from benchmarks.common import config_of
from dist_pref import Config
from dist_pref.cli.estimate.command import Estimator
from dist_pref.cli.options import GPUS, EstimateOptions

# Each card's size in GB as it is sold, and about the GiB that it has.
CARDS = {8: 8, 12: 12, 16: 16, 24: 24, 32: 32, 48: 48, 80: GPUS["h100"].gib, 141: GPUS["h200"].gib}
# Phi joins the first three projections into `qkv_proj`.
_LORA = {"use_peft": True, "lora_target_modules": ["q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj"]}
WAYS = {"Full": {}, "LoRA": _LORA, "QLoRA": _LORA | {"load_in_4bit": True, "use_bnb_nested_quant": True}}
_NEMOTRON_LAYERS = ["mamba", "moe"] * 23 + ["attention"] * 6
# A shape, and the changes that make it the whole model.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama 3B": ("3b", {}),
    "Llama 8B": ("8b", {}),
    "Llama 70B": ("70b", {}),
    "Qwen3-0.6B": ("qwen3-0.6b", {}),
    "Qwen3.5-9B": ("qwen3.5-9b", {}),
    "Gemma 3 4B": ("gemma3-4b", {}),
    "Gemma 4 E4B": ("gemma4-e4b", {}),
    "Phi-4-mini": ("phi4-mini", {}),
    "OLMo 3 7B": ("olmo3-7b", {}),
    "LFM2 1.2B": ("lfm2-1.2b", {}),
    "SmolLM3 3B": ("smollm3-3b", {}),
    "Ministral 3 3B": ("ministral3-3b", {}),
    "Granite 3 2B": ("granite-2b", {}),
    "OLMo Hybrid 7B": ("olmo-hybrid-7b", {}),
    "Qwen3-30B-A3B": ("qwen3-moe", {"num_hidden_layers": 48}),
    "GPT-OSS-20B": ("gpt-oss", {"num_hidden_layers": 24, "quantization_config": {"quant_method": "mxfp4"}}),
    "Mixtral-8x7B": ("mixtral", {"num_hidden_layers": 32}),
    "GLM-4.7-Flash": ("glm4.7-flash", {"num_hidden_layers": 47}),
    "DeepSeek-V2-Lite": ("deepseek-v2-lite", {"num_hidden_layers": 27}),
    "Nemotron 3 Nano": ("nemotron3-nano", {"layers_block_type": _NEMOTRON_LAYERS}),
}


def smallest_card(folder: str, keys: dict[str, Any]) -> str:
    """Returns the card's size, and in brackets the least peak in GiB."""
    config = Config(model_name_or_path=folder, dtype="bfloat16", per_device_train_batch_size=1, **keys)
    for name, gib in CARDS.items():
        estimator = Estimator(config, EstimateOptions(gpu_gib=gib, rows=2, prompt_tokens=1024, answer_tokens=512))
        if estimator.fits(estimate := estimator.estimate(config)):
            return f"{name} ({estimate.least_bytes / 2**30:.1f})"
    return "none"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"| Model | {' | '.join(WAYS)} |")
    for name, (shape, changes) in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            config_of(shape, **changes).save_pretrained(folder)
            # A model that is stored in 4 bits is not packed again.
            ways = (keys for keys in WAYS.values() if not ("load_in_4bit" in keys and "quantization_config" in changes))
            print(f"| {name} | {' | '.join(smallest_card(folder, keys) for keys in ways)} |", flush=True)


if __name__ == "__main__":
    main()
