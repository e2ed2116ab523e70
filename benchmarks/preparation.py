"""Time and peak memory of tokenising a file, and of finding it in the cache, by its number of pairs. It needs no GPU.

python -m benchmarks.preparation --pairs 100000 1000000
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import string
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from dist_pref.training.setup.data import train_sources

WORDS = {"prompt": 20, "chosen": 30, "rejected": 30}


def write_pairs(file: Path, pairs: int) -> None:
    """One JSON array, which is the hardest kind of file to read in parts."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 5))) for _ in range(5000)]
    with file.open("w") as stream:
        for number in range(pairs):
            row = {column: " " + " ".join(rng.choices(words, k=count)) for column, count in WORDS.items()}
            stream.write(("," if number else "[") + json.dumps(row))
        stream.write("]")


def prepare(model: str, file: Path) -> tuple[float, float, float]:
    """Seconds, the peak of resident MiB, and a pair's mean tokens."""
    from dist_pref import Config
    from dist_pref.training.setup.inputs import Inputs

    inputs, began = Inputs(Config(model_name_or_path=model, dataset_name=str(file))), time.perf_counter()
    data = inputs.prepare(train_sources(inputs.config))
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return seconds, peak, data.lengths.sum() / len(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    print("| Pairs | File, MiB | Tokens a pair | First time, s | Peak, MiB | From the cache, s | Peak, MiB |")
    for pairs in arguments.pairs:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(HF_DATASETS_CACHE=folder, HF_DATASETS_DISABLE_PROGRESS_BARS="1")
            write_pairs(file := Path(folder, "pairs.json"), pairs)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
                first, again = (fresh.submit(prepare, arguments.model, file).result() for _ in range(2))
            figures = f"{first[2]:.0f} | {first[0]:.1f} | {first[1]:.0f} | {again[0]:.1f} | {again[1]:.0f}"
            print(f"| {pairs:,} | {file.stat().st_size / 2**20:.0f} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
