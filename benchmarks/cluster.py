"""Simulates a cluster's step on one GPU, for dist_pref and for TRL. Both shard the models with FSDP2.

The GPU runs each rank's real work in turn. Wherever ranks meet, the slowest one counts. The traffic is calculated.

python -m benchmarks.cluster 3b PAIRS.json 8x128 32x128 --trainers dist_pref TRL TRL-best
"""

import argparse
import itertools
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import step_cases as cases
from benchmarks.cluster_trainers import BEST_BATCH, TRAINERS, Recipe, Row, Turns
from benchmarks.common import SHAPES, WORDS, describe_machine, limit_gpu
from benchmarks.simulated_ranks import simulated_ranks
from benchmarks.step import saved_model

# The first rank of the first step runs once more beforehand, since wrappers and optimizers set themselves up then.
_WARM_UP_TURNS = 1
# The bytes a second that a GPU sends in a collective: within its node, and in one that spans nodes.
_WITHIN_NODE, _BETWEEN_NODES, _GPUS_PER_NODE = 300e9, 50e9, 8


class Result(NamedTuple):
    """Means over the steps."""

    computing: float  # seconds
    sending: float  # seconds
    busy: float  # the share of `computing` for which a rank has work
    micro_batches: float
    peak_gib: float


def draw_lengths(data: str, tokenizer: str, count: int) -> np.ndarray:
    """Returns the tokens of each pair's prompt and answers. `data` is `reasoning`, or a file of pairs."""
    rng = np.random.default_rng(0)
    if data != "reasoning":
        return np.resize(rng.permutation(cases.lengths_in(data, tokenizer, max_length=None)), (count, 3))
    prompts, answers = rng.lognormal(np.log(200), 0.7, count), rng.lognormal(np.log(5000), 0.6, (count, 2))
    return np.column_stack([prompts, answers.clip(200, 14000)]).astype(int)


def measure(trainer: str, shape: str, recipe: Recipe, lengths: np.ndarray, scratch: Path) -> Result:
    rng, columns = np.random.default_rng(0), ("prompt_ids", "chosen_ids", "rejected_ids")
    rows: list[Row] = [
        {column: rng.integers(WORDS - 2, size=size).tolist() for column, size in zip(columns, sizes, strict=True)}
        for sizes in lengths
    ]
    steps = len(rows) // recipe.pairs
    timed = list(itertools.product(range(steps), range(recipe.gpus)))
    with simulated_ranks(recipe.gpus) as sent:
        # A model of two layers goes first, so that kernels are compiled and cuDNN has planned every shape.
        for changes in ({"num_hidden_layers": 2, "vocab_size": WORDS}, {}):
            turns = Turns(timed[:_WARM_UP_TURNS] + timed, sent)
            with tempfile.TemporaryDirectory() as folder:
                TRAINERS[trainer](saved_model(shape, scratch, **changes), rows, recipe, turns, Path(folder))

    stamps, computing, working, parts = turns.stamps[_WARM_UP_TURNS:], 0.0, 0.0, 0
    for step in range(steps):
        ranks = stamps[step * recipe.gpus :][: recipe.gpus]
        seconds = np.array([[end.seconds_since(start) for start, end in itertools.pairwise(own)] for own in ranks])
        working += seconds.mean(0).sum()
        # Sorting a large dataset would give all ranks batches of one length, which one step's few pairs cannot show.
        computing += (seconds.mean(0) if trainer == "TRL-best" else seconds.max(0)).sum()
        parts += seconds.shape[1] // 2
    link = _WITHIN_NODE if recipe.gpus <= _GPUS_PER_NODE else _BETWEEN_NODES
    sending = np.mean(turns.sent_bytes[_WARM_UP_TURNS:]) / link
    peak = max(stamp.peak_gib for own in stamps for stamp in own[1:])
    return Result(computing / steps, sending, working / computing, parts / steps, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("data", help="`reasoning`, or a file of pairs, which gives only its lengths")
    parser.add_argument("recipes", nargs="+", metavar="GPUSxPAIRS", help="the GPUs, and the pairs of one step")
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS)[:2])
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model, for a file")
    parser.add_argument("--gpu-gib", type=float, help="use no more of a larger GPU than this")
    arguments = parser.parse_args()
    recipes = [Recipe(*map(int, each.split("x"))) for each in arguments.recipes]
    for recipe in recipes:
        multiple = recipe.gpus * (BEST_BATCH if "TRL-best" in arguments.trainers else 1)
        if recipe.pairs % multiple:
            parser.error(f"on {recipe.gpus} GPUs, these trainers need a multiple of {multiple} pairs")
    print(describe_machine())
    print("| GPUs, pairs | Trainer | Seconds | Of which sending | Busy | Micro-batches | Peak GiB |")
    with tempfile.TemporaryDirectory() as scratch:
        for recipe, trainer in itertools.product(recipes, arguments.trainers):
            lengths = draw_lengths(arguments.data, arguments.tokenizer, arguments.steps * recipe.pairs)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                process.submit(limit_gpu, arguments.gpu_gib).result()
                result = process.submit(measure, trainer, arguments.model, recipe, lengths, Path(scratch)).result()
            computing, sending, busy, micro_batches, peak = result
            figures = f"{computing + sending:.2f} | {sending:.2f} | {busy:.1%} | {micro_batches:.1f} | {peak:.0f}"
            print(f"| {recipe.gpus}, {recipe.pairs} | {trainer} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
