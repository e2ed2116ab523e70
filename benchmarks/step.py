"""Whole training steps beside TRL's DPOTrainer: the same pairs, precision, optimizer and checkpointing.

python -m benchmarks.step --data chat long-prompt PAIRS.json --chart step.png
"""

import argparse
import gc
import logging
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import datasets
import numpy as np
import torch
from matplotlib.figure import Figure
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import DPOConfig, DPOTrainer

import dist_pref
from benchmarks import step_cases as cases
from benchmarks.common import DEVICE, describe_machine, save_random_llama, take_peak_gib, word_tokenizer
from dist_pref.integrations import trl as drop_in
from dist_pref.training import loop

KEYS = {
    "per_device_train_batch_size": cases.PAIRS,
    "max_steps": cases.WARM_UP + cases.TIMED,
    "max_length": cases.MAX_LENGTH,
    "train_sampling_strategy": "sequential",
    "gradient_checkpointing": True,
    "bf16": True,
    "use_cpu": DEVICE == "cpu",
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}
OURS, BEST = "dist_pref", "TRL-best"


def run_dist_pref(model: Path, data: Path, case: cases.Case, output_dir: str) -> list[float]:
    """Each runner returns the times at which its steps were logged."""
    stamps = []

    class Clock(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.getMessage().startswith("Step "):
                stamps.append(time.perf_counter())

    logger = logging.getLogger("dist_pref")
    logger.setLevel(logging.INFO)
    logger.handlers = [Clock()]
    lora = {"use_peft": True, "lora_target_modules": "all-linear"} if case.lora else {}
    paths = {"model_name_or_path": str(model), "dataset_name": str(data), "output_dir": output_dir}
    with patch.object(loop, "save_model"):
        dist_pref.train(dist_pref.Config(**KEYS, **lora, **paths, dtype=case.dtype))
    return stamps


def run_trl(kind: type, model: Path, data: Path, case: cases.Case, output_dir: str, **keys: Any) -> list[float]:
    stamps = []

    class Clock(TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                stamps.append(time.perf_counter())

    config = DPOConfig(output_dir, **KEYS, **keys, model_init_kwargs={"dtype": getattr(torch, case.dtype)})
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM") if case.lora else None
    rows = datasets.load_dataset("json", data_files=str(data), split="train")
    trainer = kind(str(model), args=config, train_dataset=rows, peft_config=lora, callbacks=[Clock()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return stamps


# Liger patches transformers for the rest of the process, so it comes last.
TRAINERS = {
    OURS: run_dist_pref,
    "drop-in": partial(run_trl, drop_in.DPOTrainer),
    "TRL": partial(run_trl, DPOTrainer),
    BEST: partial(run_trl, DPOTrainer, use_liger_kernel=DEVICE == "cuda"),
}


class Result(NamedTuple):
    seconds: np.ndarray
    peak_gib: float
    positions: int
    tokens: int
    flops: float


def measure(trainer: str, case: cases.Case, pairs: list[cases.Words], scratch: Path) -> Result:
    model = scratch / case.shape
    if not model.exists():
        save_random_llama(case.shape, word_tokenizer(), model)
    pairs = cases.grouped_by_length(pairs) if trainer == BEST else pairs
    gc.collect()
    torch.cuda.empty_cache()
    take_peak_gib()
    with tempfile.TemporaryDirectory() as folder:
        stamps = TRAINERS[trainer](model, cases.write_pairs(pairs, Path(folder, "pairs.jsonl")), case, folder)
    lengths = cases.timed_lengths(pairs)
    positions = cases.padded_positions(lengths) if trainer in ("TRL", BEST) else lengths.sum()
    seconds = np.diff(stamps[cases.WARM_UP - 1 :])
    return Result(seconds, take_peak_gib(), positions, lengths.sum(), cases.product_flops(case, lengths))


def matrix_rate() -> float:
    """FLOP/s of large bf16 products, kept up for long enough to heat the card."""
    size, rounds = (8192, 500) if DEVICE == "cuda" else (256, 5)
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=DEVICE)
    (matrix @ matrix).sum().item()
    began = time.perf_counter()
    for _ in range(rounds):
        product = matrix @ matrix
    product[0, 0].item()
    return 2 * size**3 * rounds / (time.perf_counter() - began)


def report(results: dict[tuple[str, str], dict[str, Result]], peer: str, chart: Path | None) -> None:
    rate, ratios = matrix_rate(), {}
    print(f"{describe_machine()}; {rate / 1e12:.0f} TFLOP/s. Ratios are over {peer}.")
    print("| Case | Data | Trainer | Mean ms | Median ms | Speed | Fewer tokens | Tokens/s | Of the rate | Peak GiB |")
    for (case, data), by_trainer in results.items():
        for trainer, (seconds, peak, positions, tokens, flops) in by_trainer.items():
            speed, total = by_trainer[peer].seconds.sum() / seconds.sum(), seconds.sum()
            fewer = by_trainer[peer].positions / positions
            if trainer == OURS:
                ratios[f"{case}, {data}"] = speed, fewer
            print(
                f"| {case} | {data} | {trainer} | {1000 * seconds.mean():.0f} | {1000 * np.median(seconds):.0f} "
                f"| {speed:.2f} | {fewer:.2f} | {tokens / total:.0f} | {flops / total / rate:.0%} | {peak:.1f} |"
            )
    print(f"Geometric mean of {OURS}'s speed: {statistics.geometric_mean(speed for speed, _ in ratios.values()):.2f}")
    if chart:
        figure = Figure(figsize=(8, 1.2 + 0.35 * len(ratios)), layout="constrained")
        axes, (speeds, fewer) = figure.subplots(), zip(*ratios.values(), strict=True)
        axes.barh(list(ratios), speeds, label="speed")
        axes.plot(fewer, list(ratios), "k|", markersize=14, label="fewer tokens processed")
        axes.set(xlabel=f"{OURS} over {peer}")
        axes.invert_yaxis()
        figure.legend(loc="outside upper right", ncols=2)
        figure.savefig(chart, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases.CASES, default=["1b", "3b", "8b-lora"])
    parser.add_argument("--data", nargs="+", default=list(cases.MIXES), help="mixes of lengths, or files of pairs")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model, for the files")
    parser.add_argument("--beside", nargs="+", choices=list(TRAINERS)[1:], default=[BEST], help="the last is the peer")
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    pairs = {Path(data).stem: cases.draw_pairs(data, arguments.tokenizer) for data in arguments.data}
    results: dict[tuple[str, str], dict[str, Result]] = {(case, data): {} for case in arguments.cases for data in pairs}
    with tempfile.TemporaryDirectory() as scratch:
        for trainer in (name for name in TRAINERS if name in (OURS, *arguments.beside)):
            for (case, data), by_trainer in results.items():
                by_trainer[trainer] = measure(trainer, cases.CASES[case], pairs[data], Path(scratch))
    report(results, arguments.beside[-1], arguments.chart)


if __name__ == "__main__":
    main()
