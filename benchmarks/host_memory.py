"""Rank 0's peak host memory, without the page cache, in loading, saving and exporting. It needs Linux and no GPU."""

import argparse
import json
import multiprocessing
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

import dist_pref
from benchmarks.common import WORDS, save_random_model, word_tokenizer
from benchmarks.simulated_ranks import simulated_ranks
from dist_pref.backends.read_back import LoadedWeights
from dist_pref.common.host_memory import return_freed_memory
from dist_pref.training.config import ExportOptions
from dist_pref.training.export import export
from dist_pref.training.loop import Hook, RunState

RANKS = 64
# FSDP pads the first dimension to the number of ranks, so there are as many experts.
MODELS = {"1b": {}, "qwen3-moe": {"num_experts": RANKS, "moe_intermediate_size": 128}}
_IN_STEP = threading.Event()


class LeaveOutTheStep(Hook):
    """Its gathered layers and gradients are in host memory here, but would be on a GPU."""

    needs_models = True

    def start(self, state: RunState) -> None:
        _IN_STEP.set()

    def run(self, state: RunState) -> None:
        return_freed_memory()
        _IN_STEP.clear()


def peak_gib(job: Callable[[Path, float], None], folder: Path, host_memory_gib: float) -> float:
    peak, has_ended, process = 0, threading.Event(), psutil.Process()

    def watch() -> None:
        nonlocal peak
        while not has_ended.wait(0.005):
            if not _IN_STEP.is_set():
                memory = process.memory_info()
                peak = max(peak, memory.rss - memory.shared)

    threading.Thread(target=watch, daemon=True).start()
    job(folder, host_memory_gib)
    has_ended.set()
    return peak / 2**30


def train(folder: Path, output: str, **keys: Any) -> None:
    config = dist_pref.Config(
        model_name_or_path=str(folder / "model"), dataset_name=str(folder / "pairs.jsonl"), max_steps=1, use_cpu=True,
        output_dir=str(folder / output), overwrite_output_dir=True, disable_tqdm=True, **keys,
    )  # fmt: skip
    dist_pref.train(config, [LeaveOutTheStep()])


def train_sharded(folder: Path, host_memory_gib: float) -> None:
    with simulated_ranks(RANKS), patch.object(LoadedWeights, "check_held_by"):  # the other ranks' shards are not there
        train(folder, "out", backend="fsdp2", save_strategy="no", host_memory_gib=host_memory_gib)


def write_checkpoints(folder: Path) -> None:
    train(folder, "full", optim="sgd", reference_free=True)
    train(folder, "lora", use_peft=True, lora_target_modules="all-linear")


def export_run(run: str, folder: Path, host_memory_gib: float) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as output:
        options = ExportOptions(output_dir=output, merge_adapter=run == "lora", host_memory_gib=host_memory_gib)
        export(folder / run / "checkpoint-1", options)


JOBS = {"train": train_sharded, "export": partial(export_run, "full"), "merge": partial(export_run, "lora")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--models", nargs="+", default=["1b"], choices=MODELS)
    arguments = parser.parse_args()
    print("Peak GiB with all in memory / with `host_memory_gib: 0`")
    print(f"| Model | Layers | Weights, GiB | {' | '.join(JOBS)} |")
    for shape, changes in ((name, MODELS[name]) for name in arguments.models):
        for layers in arguments.layers:
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                save_random_model(
                    shape, word_tokenizer(), folder / "model", num_hidden_layers=layers, vocab_size=WORDS, **changes
                )
                (folder / "pairs.jsonl").write_text(json.dumps({"prompt": "w1", "chosen": " w2", "rejected": " w3"}))
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
                    pool.submit(write_checkpoints, folder).result()
                    peaks = [
                        " / ".join(f"{pool.submit(peak_gib, job, folder, gib).result():.1f}" for gib in (1000, 0))
                        for job in JOBS.values()
                    ]
                # The files hold bf16, and training holds float32.
                weights = 2 * sum(file.stat().st_size for file in folder.glob("model/*.safetensors")) / 2**30
                print(f"| {shape} | {layers} | {weights:.1f} | {' | '.join(peaks)} |", flush=True)


if __name__ == "__main__":
    main()
