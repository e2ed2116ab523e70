"""The same steps of 16 pairs under several recipes' batch sizes, on one GPU.

python -m benchmarks.recipes 3b 3b:fsdp2 3b:zero3 qwen3-0.6b 8b-qlora qwen3-moe
"""

import argparse
import itertools
import multiprocessing
import tempfile
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import step_cases as cases
from benchmarks.common import describe_machine
from benchmarks.step import run
from benchmarks.step_trainers import run_dist_pref

PAIRS = 16
# Each recipe's rows in a micro-batch, and whether its steps are planned.
RECIPES = {"16 x 1": (16, True), "2 x 8": (2, True), "1 x 16": (1, True), "1 x 16, not planned": (1, False)}


def time_steps(name: str, recipe: str, steps: int, scratch: Path) -> list[tuple[float, float]]:
    """Returns the seconds and the peak GiB of each step."""
    (case, _, backend), (size, is_planned) = name.partition(":"), RECIPES[recipe]
    keys = {"per_device_train_batch_size": size, "gradient_accumulation_steps": PAIRS // size}
    trainer = partial(run_dist_pref, **keys, plan_steps=is_planned, backend=backend or "single")
    # The pairs come twice. The first time warms up every shape, so that no recipe gains from coming later.
    stamps = run(trainer, cases.CASES[case], cases.draw_pairs("chat", tokenizer="")[: steps * PAIRS] * 2, scratch)
    return [(end.seconds_since(start), end.peak_gib) for start, end in itertools.pairwise(stamps[-steps - 1 :])]


def measure(name: str, steps: int, rounds: int, scratch: Path) -> list[str]:
    """Returns a table's cell for each recipe: the milliseconds for a pair, and the peak memory.

    Each round starts with another recipe, so that a drift in the machine's speed does not always hit the same one.
    """
    order, results = deque(RECIPES), {recipe: [] for recipe in RECIPES}
    for _ in range(rounds):
        for recipe in order:
            results[recipe].append(time_steps(name, recipe, steps, scratch))
        order.rotate(-1)
    cells = []
    for result in results.values():
        seconds, peaks = np.moveaxis(result, -1, 0)
        by_round = " ".join(f"{each:.1f}" for each in 1000 * seconds.mean(1) / PAIRS)
        typical = 1000 * np.median(seconds, 0).mean() / PAIRS
        cells.append(f"{typical:.1f} ms, {peaks.max():.1f} GiB" + f" (by round: {by_round})" * (rounds > 1))
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", help=f"CASE or CASE:BACKEND. The cases are {', '.join(cases.CASES)}")
    parser.add_argument("--steps", type=int, default=4, choices=range(1, 6), help="the steps that are timed")
    parser.add_argument("--rounds", type=int, default=1, help="each step counts with its median over so many runs")
    arguments = parser.parse_args()
    print(f"{describe_machine()}\n| Case | {' | '.join(RECIPES)} |")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.cases:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                cells = process.submit(measure, name, arguments.steps, arguments.rounds, Path(scratch)).result()
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
