"""How much of its update a pretrained model keeps once it is saved, and opened in bf16 by plain transformers.

python -m benchmarks.served PAIRS.json --chart served.png
"""

import argparse
import json
import math
import multiprocessing
import random
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import torch
from matplotlib.figure import Figure
from peft import LoraConfig
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import DPOConfig, DPOTrainer

import dist_pref
from benchmarks.common import DEVICE, describe_machine
from dist_pref.cli.main import main as command
from dist_pref.training.setup.data import train_sources
from dist_pref.training.setup.inputs import Inputs

BETA, MAX_LENGTH = 0.1, 1024
KEYS = {"per_device_train_batch_size": 8, "train_sampling_strategy": "sequential", "max_length": MAX_LENGTH}
KEYS |= {"beta": BETA, "use_cpu": DEVICE == "cpu", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 10**6}
FLOAT32 = "float32"


class Recipe(NamedTuple):
    keys: dict[str, Any]
    runs: list[str]  # beside the one in float32
    lora: bool = False


# Each run's keys. The others are the trainer's defaults on a GPU: mixed precision, with float32 master weights.
RUNS: dict[str, dict[str, Any]] = {
    FLOAT32: {"bf16": False, "save_dtype": "float32"},
    "TRL, float32": {"bf16": False},
    **{f"dist_pref, {backend}": {"bf16": True, "backend": backend} for backend in ("single", "fsdp2", "zero3")},
    "dist_pref, dtype: bfloat16": {"bf16": True, "dtype": "bfloat16"},
    "TRL": {"bf16": True},
}
_SINGLE, _PURE = "dist_pref, single", "dist_pref, dtype: bfloat16"
RECIPES = {
    "100 steps at 2e-6": Recipe({"max_steps": 100, "learning_rate": 2e-6}, list(RUNS)[1:]),
    "1,000 steps at 5e-7": Recipe(
        {"max_steps": 1000, "learning_rate": 5e-7, "lr_scheduler_type": "cosine", "warmup_steps": 0.1},
        [_SINGLE, _PURE, "TRL"],
    ),
    "Merged LoRA, 100 steps at 5e-5": Recipe({"max_steps": 100, "learning_rate": 5e-5}, [_SINGLE, "TRL"], lora=True),
    "Merged LoRA, 100 steps at 5e-6": Recipe({"max_steps": 100, "learning_rate": 5e-6}, [_SINGLE, "TRL"], lora=True),
}

Row = dict[str, str]


def read_pairs(data: str, model: str) -> list[Row]:
    """As templated text that ends with the end token, which both trainers tokenise alike. They come shuffled."""
    inputs = Inputs.resolve(dist_pref.Config(model_name_or_path=model, dataset_name=data))
    decode, rows = inputs.tokenizer.decode, []
    for prompt, (chosen, rejected), *_ in inputs.prepare(train_sources(inputs.config)):
        if len(prompt) + max(len(chosen), len(rejected)) <= MAX_LENGTH and chosen != rejected:
            answers = {"chosen": decode(chosen).rstrip(), "rejected": decode(rejected).rstrip()}
            rows.append({"prompt": decode(prompt)} | answers)
    random.Random(0).shuffle(rows)
    return rows


def train_ours(model: str, data: Path, recipe: Recipe, keys: dict[str, Any], folder: Path) -> Path:
    lora = {"use_peft": True, "lora_target_modules": "all-linear"} if recipe.lora else {}
    paths = {"model_name_or_path": model, "dataset_name": str(data), "output_dir": str(folder / "run")}
    dist_pref.train(dist_pref.Config(**KEYS | recipe.keys | keys | lora | paths))
    if not recipe.lora:
        return folder / "run"
    flags = ["--save_dtype", keys["save_dtype"]] if "save_dtype" in keys else []
    command(["export", str(folder / "run"), "--merge_adapter", "--output_dir", str(folder / "merged"), *flags])
    return folder / "merged"


def train_trl(model: str, data: Path, recipe: Recipe, keys: dict[str, Any], folder: Path) -> Path:
    """It saves float32 weights, and LoRA is merged in float32: the most that TRL can keep."""
    config = DPOConfig(
        str(folder), **KEYS | recipe.keys | keys, gradient_checkpointing=False, model_init_kwargs={"dtype": "float32"}
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM") if recipe.lora else None
    rows = datasets.load_dataset("json", data_files=str(data), split="train", cache_dir=str(folder / "cache"))
    trainer = DPOTrainer(model, args=config, train_dataset=rows, peft_config=lora)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    (trainer.model.merge_and_unload() if lora else trainer.model).save_pretrained(folder / "run")
    return folder / "run"


@torch.no_grad()
def preferences(folder: str | Path, tokenizer: Any, rows: list[Row], dtype: torch.dtype) -> Tensor:
    """For each row, the chosen answer's log-prob less the rejected one's."""
    model, sums = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE), []
    encode = partial(tokenizer.encode, add_special_tokens=False)
    sequences = [(encode(row["prompt"]), encode(row[side])) for row in rows for side in ("chosen", "rejected")]
    for first in range(0, len(sequences), 16):
        batch = sequences[first : first + 16]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(a + b) for a, b in batch], batch_first=True).to(DEVICE)
        for logits, (prompt, answer) in zip(model(ids, use_cache=False).logits, batch, strict=True):
            logps = logits[len(prompt) - 1 :][: len(answer)].float().log_softmax(1)
            sums.append(logps[range(len(answer)), answer].sum())
    chosen, rejected = torch.stack(sums).view(-1, 2).cpu().T
    return chosen - rejected


def margins(model: str, data: Path, held_out: list[Row], recipe: str, run: str) -> dict[str, list[float]]:
    """Of the held-out pairs, by the dtype in which the result and the starting model are opened."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan every new length
    tokenizer, result = AutoTokenizer.from_pretrained(model), {}
    with tempfile.TemporaryDirectory() as folder:
        train = train_trl if run.startswith("TRL") else train_ours
        saved = train(model, data, RECIPES[recipe], RUNS[run], Path(folder))
        for dtype in ("bfloat16", "float32"):
            after, before = (preferences(each, tokenizer, held_out, getattr(torch, dtype)) for each in (saved, model))
            result[dtype] = (BETA * (after - before)).tolist()
    print(f"{recipe}, {run}: {json.dumps(result)}", file=sys.stderr)
    return result


def share(got: list[float], want: list[float]) -> tuple[float, float]:
    """Of the mean margin, in percent, and its standard error."""
    whole, gaps = statistics.mean(want), [a - b for a, b in zip(got, want, strict=True)]
    return 100 * statistics.mean(got) / whole, 100 * statistics.stdev(gaps) / len(gaps) ** 0.5 / whole


def report(results: dict[tuple[str, str], dict[str, list[float]]]) -> None:
    print(f"{describe_machine()}. Shares and errors are against the float32 run, opened in float32.")
    print("| Recipe | Run | Margin in bf16 | Share | Margin in float32 | Share | Error by pair |")
    for (recipe, run), by_dtype in results.items():
        want, cells = results[recipe, FLOAT32]["float32"], []
        for got in by_dtype.values():
            cells += [f"{statistics.mean(got):.3f}", "{:.1f}% ± {:.1f}".format(*share(got, want))]
        error = math.dist(by_dtype["float32"], want) / math.hypot(*want)
        print("|", " | ".join([recipe, run, *cells, f"{error:.1%}"]), "|")


def draw_chart(results: dict[tuple[str, str], dict[str, list[float]]], file: Path) -> None:
    recipes = list(dict.fromkeys(recipe for recipe, _ in results))
    runs = {recipe: [run for run in RECIPES[recipe].runs if FLOAT32 not in run] for recipe in recipes}
    figure = Figure(figsize=(8, 1.2 + 0.36 * sum(map(len, runs.values()))), layout="constrained")
    panels = figure.subplots(len(runs), sharex=True, squeeze=False, height_ratios=list(map(len, runs.values())))
    for axes, (recipe, names) in zip(panels.flat, runs.items(), strict=True):
        want = results[recipe, FLOAT32]["float32"]
        shares, errors = zip(*(share(results[recipe, run]["bfloat16"], want) for run in names), strict=True)
        bars = axes.barh(names, shares, xerr=errors, color=["0.7" if run == "TRL" else "skyblue" for run in names])
        for bar, value in zip(bars, shares, strict=True):
            axes.text(108, bar.get_center()[1], f"{value:.0f}%", verticalalignment="center")
        axes.axvline(100, color="k", linestyle=":", linewidth=1)
        axes.set_title(recipe, loc="left", fontsize=10)
        axes.set_xlim(0, 118)
        axes.invert_yaxis()
    axes.set(xlabel="Held-out margin when opened in bf16, in % of the float32 run's")
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a file of pairs, in any format that dist_pref reads")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--held-out", type=int, default=256)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--workers", type=int, default=1, help="runs at a time; nothing is timed")
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    rows = read_pairs(arguments.data, arguments.model)
    held_out, trained = rows[: arguments.held_out], rows[arguments.held_out :]
    print(f"{len(trained)} pairs to train on, and {len(held_out)} held out.")
    jobs = [(recipe, run) for recipe in arguments.recipes for run in (FLOAT32, *RECIPES[recipe].runs)]
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(arguments.workers, spawn, max_tasks_per_child=1) as pool,
    ):
        (data := Path(scratch, "pairs.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in trained))
        pending = {job: pool.submit(margins, arguments.model, data, held_out, *job) for job in jobs}
        results = {job: future.result() for job, future in pending.items()}
    report(results)
    if arguments.chart:
        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
