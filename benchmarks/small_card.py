"""Whether a large model trains with LoRA on one small card. Other flags go to `dist-pref train`.

python -m benchmarks.small_card qwen3-30b-a3b

GPT-OSS trains whole under the card's cap. The other models would fill the disk in 16 bits, so this runs their first 2
and their first 4 layers, and takes each further layer to add as much memory as those two did. Then it trains the 4
layers under the cap, beside one tensor that takes the memory of all the missing layers.
"""

import argparse
import gc
import json
import sys
import tempfile
import traceback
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

GIB, DEPTHS, STEPS = 2**30, (2, 4), 3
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
    is_whole: bool = False

    @property
    def depth(self) -> int:
        """The number of layers that are saved, and that train under the cap."""
        return self.layers if self.is_whole else DEPTHS[-1]


CASES = {
    "qwen3-30b-a3b": Case("qwen3-moe", {}, 48, 24, _ATTENTION | {"load_in_4bit": True}),
    "qwen3-30b-a3b-experts": Case("qwen3-moe", {}, 48, 24, _ATTENTION | _EXPERTS | _NESTED | {"lora_r": 4}),
    "gpt-oss-20b": Case("gpt-oss", {}, 24, 16, _ATTENTION, is_whole=True),
    "70b": Case("70b", {}, 80, 48, _NESTED | {"lora_target_modules": "all-linear"}),
    "tiny": Case("qwen3-moe", _TINY | {"moe_intermediate_size": 64}, 48, 24, _ATTENTION | _EXPERTS | _NESTED),
    "tiny-mxfp4": Case("gpt-oss", _TINY, 2, 16, _ATTENTION, is_whole=True),
}


class Memory(NamedTuple):
    """In GiB."""

    start: float  # the peak while the model is loaded and checked
    steps: float  # the steps' peak
    gaps: float  # between the loaded weights, where the allocator cannot give memory back


class Watch(Hook):
    needs_models = True

    def start(self, state: RunState) -> None:
        torch.cuda.empty_cache()
        self.memory = Memory(take_peak_gib(), 0, (torch.cuda.memory_reserved() - torch.cuda.memory_allocated()) / GIB)

    def run(self, state: RunState) -> None:
        self.loss = state.progress.step_metrics[-1]["loss"]
        if state.progress.step == STEPS:
            self.memory = self.memory._replace(steps=take_peak_gib())
            raise Finished


def save_model(case: Case, folder: Path) -> None:
    """Saves the weights as the real model's files hold them."""
    with torch.device(DEVICE):
        config = config_of(case.shape, **case.changes, num_hidden_layers=case.depth)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    weights = model.state_dict()
    for name in [name for name, weight in weights.items() if weight.ndim == 3 and case.shape == "gpt-oss"]:
        experts, inputs, outputs = weights.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, device=DEVICE)
        weights |= {f"{name}_blocks": blocks, f"{name}_scales": torch.full_like(blocks[..., 0], 120)}
    model.save_pretrained(folder, state_dict=weights)
    word_tokenizer().save_pretrained(folder)


def save_config(case: Case, depth: int, folder: Path) -> None:
    """Makes the model in `folder` one of so many layers. It ignores any further layers in its files."""
    stored = {"quantization_config": {"quant_method": "mxfp4"}} if case.shape == "gpt-oss" else {}
    config_of(case.shape, **case.changes, **stored, num_hidden_layers=depth).save_pretrained(folder)


def config_for(case: Case, depth: int, folder: Path, **keys: Any) -> dist_pref.Config:
    """Also cuts the model in `folder` to so many layers."""
    save_config(case, depth, folder / "model")
    paths = {
        "model_name_or_path": folder / "model",
        "dataset_name": folder / "pairs.jsonl",
        "output_dir": folder / "out",
    }
    recipe = {"use_peft": True, "dtype": "bfloat16", "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    recipe |= {"max_steps": STEPS + 1, "logging_steps": STEPS + 1, "save_strategy": "no", "overwrite_output_dir": True}
    # The planner would find room for both pairs at once in a few layers, where the whole model has none.
    recipe |= {"plan_steps": case.is_whole, "disable_tqdm": True, "use_cpu": DEVICE == "cpu"}
    return dist_pref.Config(**{key: str(path) for key, path in paths.items()} | recipe | case.keys | keys)


def train(config: dist_pref.Config, ballast_gib: float = 0) -> Watch:
    gc.collect()
    torch.cuda.empty_cache()
    if (left := torch.cuda.memory_allocated() / GIB) > 0.25:
        print(f"An earlier run has left {left:.1f} GiB on the GPU, so the figures are too high.")
    ballast = torch.empty(int(ballast_gib * GIB), dtype=torch.uint8, device=DEVICE)
    take_peak_gib()
    with suppress(Finished):
        dist_pref.train(config, [watch := Watch()])
    del ballast
    return watch


def extrapolate(case: Case, folder: Path, keys: dict[str, Any]) -> float:
    """Returns the GiB that the missing layers would add."""
    print("| Layers | Start-up GiB | Steps GiB | Gaps GiB |\n|---|--:|--:|--:|")
    least = {} if keys.get("activation_offloading") else {"layer_memory_gib": 0}
    measured = [np.array(train(config_for(case, depth, folder, **least | keys)).memory) for depth in DEPTHS]
    missing = (measured[1] - measured[0]).clip(min=0) / (DEPTHS[1] - DEPTHS[0]) * (case.layers - DEPTHS[1])
    missing[-1] = 0  # we take it that later weights fill the gaps that earlier ones leave
    names = *DEPTHS, f"{case.layers}, extrapolated"
    for name, figures in zip(names, [*measured, measured[1] + missing], strict=True):
        print(f"| {name} | {' | '.join(f'{each:.2f}' for each in figures)} |", flush=True)
    return float(np.nan_to_num(missing.max()))


def measure(case: Case, folder: Path, keys: dict[str, Any]) -> None:
    cap, ballast = case.card_gib - _OUTSIDE_TORCH_GIB, 0 if case.is_whole else extrapolate(case, folder, keys)
    limit_gpu(cap)
    trial = f"Under a cap of {cap} GiB, with {ballast:.2f} GiB held for the {case.layers - case.depth} missing layers"
    try:
        watch = train(config_for(case, case.depth, folder, **keys), ballast)
        print(f"{trial}: it trains, with a peak of {max(watch.memory[:2]):.2f} GiB and a loss of {watch.loss:.4f}.")
    except torch.OutOfMemoryError:
        traceback.print_exc()
        sys.exit(f"{trial}: out of memory.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--tokens", type=int, default=2048, help="of a pair: half are its prompt")
    arguments, flags = parser.parse_known_args()
    case, rng = CASES[arguments.case], np.random.default_rng(0)
    sizes = {"prompt_ids": arguments.tokens // 2, "chosen_ids": arguments.tokens // 4}
    sizes["rejected_ids"] = sizes["chosen_ids"]
    pairs = [{name: rng.integers(WORDS - 2, size=size).tolist() for name, size in sizes.items()} for _ in range(16)]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(describe_machine(), f"{arguments.case}, pairs of {arguments.tokens} tokens: {case.keys} {flags}", sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "pairs.jsonl").write_text("".join(f"{json.dumps(pair)}\n" for pair in pairs))
        save_model(case, Path(scratch, "model"))
        measure(case, Path(scratch), parse_flags(flags))


if __name__ == "__main__":
    main()
