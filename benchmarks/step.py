"""Whole training steps beside TRL's DPOTrainer: the same files, order, precision, optimizer and checkpointing.

python -m benchmarks.step
"""

import argparse
import gc
import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from transformers import PrinterCallback, TrainerCallback
from trl import DPOConfig, DPOTrainer

import dist_pref
from benchmarks.common import DEVICE, SHAPES, WORDS, describe_machine, save_random_llama, word_tokenizer
from dist_pref.integrations import trl as drop_in

PAIRS, WARM_UP, TIMED = 8, 4, 10
# The median and the log-normal sigma of prompt lengths, then of answer lengths.
MIXES = {"chat": ((110, 0.9), (230, 0.7)), "long-prompt": ((600, 0.4), (110, 0.7))}


def write_pairs(mix: str, file: Path) -> None:
    rng = np.random.default_rng(0)

    def text(median: int, sigma: float, is_answer: bool) -> str:
        length = int(np.clip(rng.lognormal(np.log(median), sigma), 4, 1000))
        words = rng.integers(3, WORDS, length) - 3
        return "".join(f" w{word}" for word in words[: length - is_answer])  # an answer gets an end token

    prompt, answer = MIXES[mix]
    with file.open("w") as stream:
        for _ in range(PAIRS * (WARM_UP + TIMED)):
            row = {"prompt": text(*prompt, False), "chosen": text(*answer, True), "rejected": text(*answer, True)}
            print(json.dumps(row), file=stream)


def run_dist_pref(model: Path, data: Path, keys: dict[str, Any]) -> list[dict[str, float]]:
    dist_pref.train(dist_pref.Config(model_name_or_path=str(model), dataset_name=str(data), dtype="bfloat16", **keys))
    return [json.loads(line) for line in Path(keys["output_dir"], "metrics.jsonl").read_text().splitlines()]


def run_trl(kind: type[DPOTrainer], model: Path, data: Path, keys: dict[str, Any]) -> list[dict[str, float]]:
    lines = []

    class Clock(TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                lines.append(logs | {"train_runtime": time.perf_counter()})

    config = DPOConfig(**keys, model_init_kwargs={"dtype": torch.bfloat16})
    rows = datasets.load_dataset("json", data_files=str(data), split="train")
    trainer = kind(str(model), args=config, train_dataset=rows, callbacks=[Clock()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return lines


TRAINERS = {
    "TRL": partial(run_trl, DPOTrainer),
    "the TRL drop-in": partial(run_trl, drop_in.DPOTrainer),
    "dist_pref": run_dist_pref,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="3b")
    parser.add_argument("--mixes", nargs="+", choices=MIXES, default=list(MIXES))
    arguments = parser.parse_args()
    table = [
        "| Lengths | Trainer | Mean ms | Median ms | Speed over TRL | Peak GiB | Tokens |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        save_random_llama(arguments.shape, word_tokenizer(), model)
        for mix in arguments.mixes:
            data = Path(scratch, f"{mix}.jsonl")
            write_pairs(mix, data)
            means = {}
            for name, run in TRAINERS.items():
                gc.collect()
                if DEVICE == "cuda":
                    torch.cuda.empty_cache()
                    torch.cuda.reset_peak_memory_stats()
                with tempfile.TemporaryDirectory() as output_dir:
                    keys = {
                        "output_dir": output_dir,
                        "per_device_train_batch_size": PAIRS,
                        "max_steps": WARM_UP + TIMED,
                        "max_length": 2048,
                        "train_sampling_strategy": "sequential",
                        "gradient_checkpointing": True,
                        "bf16": True,
                        "use_cpu": DEVICE == "cpu",
                        "logging_steps": 1,
                        "save_strategy": "no",
                        "disable_tqdm": True,
                    }
                    lines = run(model, data, keys)
                steps = 1000 * np.diff([line["train_runtime"] for line in lines[WARM_UP - 1 :]])
                means[name] = steps.mean()
                peak = torch.cuda.max_memory_allocated() / 2**30 if DEVICE == "cuda" else float("nan")
                figures = f"{means[name]:.0f} | {statistics.median(steps):.0f} | {means['TRL'] / means[name]:.2f}"
                table.append(f"| {mix} | {name} | {figures} | {peak:.1f} | {lines[-1]['num_tokens']:.0f} |")
    print(describe_machine(), *table, sep="\n")


if __name__ == "__main__":
    main()
