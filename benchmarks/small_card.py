"""Whether a large model trains with LoRA on one small card. Other flags go to `dist-pref train`.

python -m benchmarks.small_card qwen3-30b-a3b

The whole model trains, under a cap on the GPU's memory. In 16 bits it would fill the disk, so only its first layers
have random weights. The others' are zeros in sparse files, which take no disk, but as much memory as any weights.
"""

import argparse
import json
import logging
import math
import struct
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers import AutoModelForCausalLM

import dist_pref
from benchmarks.common import (
    DEVICE,
    WORDS,
    Finished,
    config_of,
    describe_machine,
    limit_gpu,
    take_peak_gib,
    word_tokenizer,
)
from dist_pref.cli.flags import parse_flags
from dist_pref.training.loop import Hook, RunState

RANDOM_LAYERS = 2
# What a card of so many "GB" does not give to torch: its own reserve, and CUDA's context.
_OUTSIDE_TORCH_GIB = 1
_ATTENTION = {"lora_target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
_EXPERTS = {"lora_target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
_TINY = {"hidden_size": 64, "intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2}
_TINY |= {"head_dim": 8, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": WORDS}
_NESTED = {"load_in_4bit": True, "use_bnb_nested_quant": True}


class Case(NamedTuple):
    shape: str
    changes: dict[str, Any]
    layers: int
    card_gib: int
    keys: dict[str, Any]


CASES = {
    "qwen3-30b-a3b": Case("qwen3-moe", {}, 48, 24, _ATTENTION | {"load_in_4bit": True}),
    "qwen3-30b-a3b-experts": Case("qwen3-moe", {}, 48, 24, _ATTENTION | _EXPERTS | _NESTED | {"lora_r": 4}),
    "gpt-oss-20b": Case("gpt-oss", {}, 24, 16, _ATTENTION),
    "8b": Case("8b", {}, 32, 24, {"lora_target_modules": "all-linear"}),
    "70b": Case("70b", {}, 80, 48, _NESTED | {"lora_target_modules": "all-linear"}),
    "tiny": Case("qwen3-moe", _TINY | {"moe_intermediate_size": 64}, 4, 24, _ATTENTION | _EXPERTS | _NESTED),
    "tiny-mxfp4": Case("gpt-oss", _TINY, 4, 16, _ATTENTION),
}


class Watch(Hook):
    """Notes the peaks in GiB, and ends the run before it saves the model."""

    needs_models = True

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def start(self, state: RunState) -> None:
        self.start_up_peak = take_peak_gib()

    def run(self, state: RunState) -> None:
        if state.progress.step == self._steps:
            self.steps_peak, self.loss = take_peak_gib(), state.progress.step_metrics[-1]["loss"]
            raise Finished


def save_model(case: Case, folder: Path) -> None:
    """Saves the weights as the real model's files hold them."""
    with torch.device(DEVICE):
        config = config_of(case.shape, **case.changes, num_hidden_layers=RANDOM_LAYERS)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    weights = model.state_dict()
    for name in [name for name, weight in weights.items() if weight.ndim == 3 and case.shape == "gpt-oss"]:
        experts, inputs, outputs = weights.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, device=DEVICE)
        weights |= {f"{name}_blocks": blocks, f"{name}_scales": torch.full_like(blocks[..., 0], 120)}
    model.save_pretrained(folder, state_dict=weights)
    _add_zero_layers(folder, case.layers)
    stored = {"quantization_config": {"quant_method": "mxfp4"}} if case.shape == "gpt-oss" else {}
    config_of(case.shape, **case.changes, **stored, num_hidden_layers=case.layers).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)


def _add_zero_layers(folder: Path, layers: int) -> None:
    """Each further layer gets a file with the first layer's shapes. The safetensors library would write every zero."""
    with (first := (folder / "model.safetensors").rename(folder / "first.safetensors")).open("rb") as stream:
        entries = json.loads(stream.read(*struct.unpack("<Q", stream.read(8))))
    del entries["__metadata__"]
    files = dict.fromkeys(entries, first.name)
    for layer in range(RANDOM_LAYERS, layers):
        header, size = {}, 0
        for name, entry in entries.items():
            if ".layers.0." in name:
                start, size = size, size + entry["data_offsets"][1] - entry["data_offsets"][0]
                header[name.replace(".layers.0.", f".layers.{layer}.")] = entry | {"data_offsets": [start, size]}
        text = json.dumps(header).encode()
        text = text.ljust(8 * math.ceil(len(text) / 8))  # which aligns the tensors
        with (file := folder / f"layer-{layer}.safetensors").open("wb") as stream:
            stream.write(struct.pack("<Q", len(text)) + text)
            stream.truncate(stream.tell() + size)
        files |= dict.fromkeys(header, file.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def config_for(case: Case, folder: Path, steps: int, **keys: Any) -> dist_pref.Config:
    paths = {"model_name_or_path": "model", "dataset_name": "pairs.jsonl", "output_dir": "out"}
    recipe = {"use_peft": True, "dtype": "bfloat16", "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    recipe |= {"max_steps": steps + 1, "logging_steps": steps + 1, "save_strategy": "no"}
    recipe |= {"disable_tqdm": True, "use_cpu": DEVICE == "cpu"}
    return dist_pref.Config(**{key: str(folder / name) for key, name in paths.items()} | recipe | case.keys | keys)


def draw_pairs(tokens: int, spread: float) -> list[dict[str, list[int]]]:
    """A pair has a median of `tokens`, and half of them are its prompt."""
    rng = np.random.default_rng(0)
    sizes = np.ceil(tokens * np.array([0.5, 0.25, 0.25]) * rng.lognormal(0, spread, (256, 3))).astype(int)
    columns = "prompt_ids", "chosen_ids", "rejected_ids"
    return [
        {column: rng.integers(WORDS - 2, size=size).tolist() for column, size in zip(columns, pair, strict=True)}
        for pair in sizes
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--tokens", type=int, default=2048, help="of a pair")
    parser.add_argument("--spread", type=float, default=0, help="makes the lengths log-normal, with this sigma")
    parser.add_argument("--steps", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    case, watch = CASES[arguments.case], Watch(arguments.steps)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dist_pref").setLevel(logging.INFO)  # which shows what is fused, and the step's plan
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(describe_machine(), f"{vars(arguments)} {case.keys} {flags}", sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        pairs = draw_pairs(arguments.tokens, arguments.spread)
        Path(scratch, "pairs.jsonl").write_text("".join(f"{json.dumps(pair)}\n" for pair in pairs))
        save_model(case, Path(scratch, "model"))
        torch.cuda.empty_cache()
        take_peak_gib()
        limit_gpu(cap := case.card_gib - _OUTSIDE_TORCH_GIB)
        with suppress(Finished):
            dist_pref.train(config_for(case, Path(scratch), arguments.steps, **parse_flags(flags)), [watch])
    peaks = f"{watch.start_up_peak:.2f} GiB at start-up and {watch.steps_peak:.2f} in the steps"
    print(f"It trains under a cap of {cap} GiB, with peaks of {peaks}. The last loss is {watch.loss:.4f}.")


if __name__ == "__main__":
    main()
