"""The same steps of 16 pairs under several recipes' batch sizes, on one GPU.

python -m benchmarks.recipes 3b 3b:fsdp2 3b:zero3 qwen3-0.6b 8b-qlora qwen3-moe
"""

import argparse
import itertools
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import step_cases as cases
from benchmarks.common import describe_machine
from benchmarks.step import run
from benchmarks.step_trainers import run_dist_pref

PAIRS = 16
# Each recipe's rows in a micro-batch, and whether its steps are planned.
RECIPES = {"16 x 1": (16, True), "2 x 8": (2, True), "1 x 16": (1, True), "1 x 16, not planned": (1, False)}


def measure(name: str, steps: int, scratch: Path) -> list[str]:
    """Returns a table's cell for each recipe: the milliseconds for a pair, and the peak memory."""
    case, _, backend = name.partition(":")
    pairs, cells = cases.draw_pairs("chat", tokenizer="")[: steps * PAIRS], []
    for size, is_planned in RECIPES.values():
        keys = {"per_device_train_batch_size": size, "gradient_accumulation_steps": PAIRS // size}
        trainer = partial(run_dist_pref, **keys, plan_steps=is_planned, backend=backend or "single")
        # The pairs come twice. The first time warms up every shape, so that no recipe gains from coming later.
        timed = list(itertools.pairwise(run(trainer, cases.CASES[case], pairs * 2, scratch)))[-steps:]
        seconds = sum(end.seconds_since(start) for start, end in timed)
        cells.append(f"{1000 * seconds / len(pairs):.1f} ms, {max(end.peak_gib for _, end in timed):.1f} GiB")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", help=f"CASE or CASE:BACKEND. The cases are {', '.join(cases.CASES)}")
    parser.add_argument("--steps", type=int, default=4, choices=range(1, 6), help="the steps that are timed")
    arguments = parser.parse_args()
    print(f"{describe_machine()}\n| Case | {' | '.join(RECIPES)} |")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.cases:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                cells = process.submit(measure, name, arguments.steps, Path(scratch)).result()
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
