"""Rank 0's peak host memory, without the page cache, from loading a model to saving it. It needs Linux and no GPU."""

import argparse
import json
import multiprocessing
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import psutil

import dist_pref
from benchmarks.common import WORDS, save_random_model, word_tokenizer
from benchmarks.simulated_ranks import simulated_ranks
from dist_pref.backends.read_back import LoadedWeights

RANKS = 64
# FSDP pads the first dimension to the number of ranks, so there are as many experts.
MODELS = {"1b": {}, "qwen3-moe": {"num_experts": RANKS, "moe_intermediate_size": 128}}


def peak_gib(folder: Path, host_memory_gib: float) -> float:
    peak, has_ended, process = 0, threading.Event(), psutil.Process()

    def watch() -> None:
        nonlocal peak
        while not has_ended.wait(0.005):
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)

    threading.Thread(target=watch, daemon=True).start()
    config = dist_pref.Config(
        model_name_or_path=str(folder / "model"), dataset_name=str(folder / "pairs.jsonl"), backend="fsdp2",
        output_dir=str(folder / "out"), overwrite_output_dir=True, max_steps=1, save_strategy="no", use_cpu=True,
        disable_tqdm=True, host_memory_gib=host_memory_gib,
    )  # fmt: skip
    with simulated_ranks(RANKS), patch.object(LoadedWeights, "check_held_by"):  # the other ranks' shards are not there
        dist_pref.train(config)
    has_ended.set()
    return peak / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--models", nargs="+", default=["1b"], choices=MODELS)
    arguments = parser.parse_args()
    print("| Model | Layers | Weights, GiB | All in memory | `host_memory_gib: 0` |\n|---|--:|--:|--:|--:|")
    for shape, changes in ((name, MODELS[name]) for name in arguments.models):
        for layers in arguments.layers:
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                save_random_model(
                    shape, word_tokenizer(), folder / "model", num_hidden_layers=layers, vocab_size=WORDS, **changes
                )
                (folder / "pairs.jsonl").write_text(json.dumps({"prompt": "w1", "chosen": " w2", "rejected": " w3"}))
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
                    peaks = [pool.submit(peak_gib, folder, gib).result() for gib in (1000, 0)]
                weights = sum(file.stat().st_size for file in folder.glob("out/*.safetensors")) / 2**30
                print(f"| {shape} | {layers} | {weights:.1f} | {peaks[0]:.1f} | {peaks[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
