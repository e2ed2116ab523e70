"""Whole training steps beside TRL's DPOTrainer or RewardTrainer: the same pairs, precision and optimizer.

python -m benchmarks.step --data chat long-prompt PAIRS.json
python -m benchmarks.step --cases 3b --data reasoning --pairs 4 --batch-size 1 --beside TRL-as-written
"""

import argparse
import gc
import itertools
import multiprocessing
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import images
from benchmarks import step_cases as cases
from benchmarks.common import AS_REWARD_MODEL, DEVICE, WORDS, describe_machine, save_random_model, word_tokenizer
from benchmarks.step_trainers import AS_WRITTEN, BEST, OURS, TRAINERS, UNSLOTH, WHOLE_CARD, Stamp, is_sorted


class Result(NamedTuple):
    seconds: np.ndarray
    peak_gib: float
    positions: int
    tokens: int
    flops: float


class Ratios(NamedTuple):
    speed: float
    speed_by_medians: float
    fewer_tokens: float


Row = tuple[str, str]  # the case and the data
Results = dict[Row, dict[str, Result]]


def saved_model(shape: str, scratch: Path, **changes: int) -> Path:
    """Returns the folder of a random model, and frees the GPU for a run on it."""
    model = scratch / "-".join([shape, *changes])
    if not model.exists():
        save_random_model(shape, word_tokenizer(), model, **changes)
    gc.collect()
    torch.cuda.empty_cache()
    return model


def run(
    trainer: Callable[..., list[Stamp]], case: cases.Case, pairs: list[cases.Words], scratch: Path, **changes: int
) -> list[Stamp]:
    model = saved_model(case.shape, scratch, **(AS_REWARD_MODEL if case.is_reward else {}), **changes)
    with tempfile.TemporaryDirectory() as folder:
        return trainer(model, cases.write_pairs(pairs, Path(folder, "pairs.jsonl")), case, folder)


def measure(trainer: str, case: cases.Case, data: dict[str, list[cases.Words]], scratch: Path) -> dict[str, Result]:
    """One run warms up, and then takes all the data in turn."""
    sorts = is_sorted(trainer, case)
    data = {name: images.with_images(pairs) if case.has_images else pairs for name, pairs in data.items()}
    data = {name: cases.grouped_by_length(pairs) if sorts else pairs for name, pairs in data.items()}
    timed = [pair for pairs in data.values() for pair in pairs]
    # A model of few layers goes first, for what a long run pays only once. Padded batches come in few shapes, so it
    # meets those that are timed, and cuDNN plans them. Unpadded ones are new at each step, so it meets others.
    shift = 0 if sorts or trainer in ("TRL", AS_WRITTEN) else case.pairs // 2
    run(TRAINERS[trainer], case, timed[shift:], scratch, num_hidden_layers=case.rehearsed_layers, vocab_size=WORDS)
    warm_up = cases.warm_up(list(data.values()), case.pairs)
    if trainer in (OURS, "zero2") and case.layer_memory_gib is None:
        warm_up += 2 * cases.like_short_steps(timed, case.pairs)  # a long run captures each length's graphs once
    stamps = run(TRAINERS[trainer], case, warm_up + timed, scratch)
    steps, results = itertools.pairwise(stamps[len(warm_up) // case.pairs - 1 :]), {}
    for name, pairs in data.items():
        lengths, own = cases.lengths_by_step(pairs, case.pairs), list(itertools.islice(steps, cases.TIMED))
        results[name] = Result(
            seconds=np.array([end.seconds_since(start) for start, end in own]),
            peak_gib=max(end.peak_gib for _, end in own),
            positions=sum(end.padded_positions for _, end in own) or lengths.sum(),
            tokens=lengths.sum(),
            flops=cases.matmul_flops(case, lengths),
        )
    return results


def measure_unsloth(packages: Path, *arguments: object) -> dict[str, Result]:
    """`measure`, with `packages` in front of the installed ones."""
    path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "job")).write_bytes(pickle.dumps(arguments))
        environment = os.environ | {"PYTHONPATH": path, "UNSLOTH_COMPILE_LOCATION": f"{folder}/compiled"}
        command = [sys.executable, "-m", "benchmarks.step_unsloth", file]
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
        return pickle.loads(file.read_bytes())


def set_allocator(trainer: str) -> None:
    """A peer that fills the card would otherwise lose a fifth of it to gaps between blocks."""
    if trainer in (WHOLE_CARD, UNSLOTH[1]):
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"


def measure_apart(trainer: str, unsloth: Path, *arguments: object) -> dict[str, Result]:
    """`measure` in a new process: Liger patches transformers for good, and DeepSpeed's hooks keep a model alive."""
    function = partial(measure_unsloth, unsloth) if trainer in UNSLOTH else measure
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_allocator, (trainer,)) as process:
        return process.submit(function, trainer, *arguments).result()


def matmul_rate() -> float:
    """FLOP/s of large bf16 matmuls, kept up for long enough to heat the GPU."""
    size, rounds = (8192, 500) if DEVICE == "cuda" else (256, 5)
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=DEVICE)
    (matrix @ matrix).sum().item()
    began = time.perf_counter()
    for _ in range(rounds):
        result = matrix @ matrix
    result[0, 0].item()
    return 2 * size**3 * rounds / (time.perf_counter() - began)


def ratios_over(peer: str, results: Results) -> dict[Row, Ratios]:
    """In the rows that both trainers finished."""
    both = {row: (each[OURS], each[peer]) for row, each in results.items() if OURS in each and peer in each}
    return {
        row: Ratios(
            theirs.seconds.sum() / ours.seconds.sum(),
            np.median(theirs.seconds) / np.median(ours.seconds),
            theirs.positions / ours.positions,
        )
        for row, (ours, theirs) in both.items()
    }


def report(results: Results, beside: list[str]) -> None:
    rate = matmul_rate()
    print(f"{describe_machine()}; {rate / 1e12:.0f} TFLOP/s. Ratios are {OURS}'s over the row's trainer.")
    print(
        "| Case | Data | Trainer | Mean ms | Median ms | Speed | By medians | Fewer tokens | Tokens/s | Of the rate "
        "| Peak GiB |"
    )
    ratios = {peer: ratios_over(peer, results) for peer in beside}
    for row, by_trainer in results.items():
        for trainer, (seconds, peak, _, tokens, flops) in by_trainer.items():
            total, own = seconds.sum(), ratios.get(trainer, {}).get(row)
            times = f"{1000 * seconds.mean():.0f}", f"{1000 * np.median(seconds):.0f}"
            relative = [f"{each:.2f}" for each in own] if own else [""] * 3
            rates = f"{tokens / total:.0f}", f"{flops / total / rate:.0%}"
            print("|", " | ".join([*row, trainer, *times, *relative, *rates, f"{peak:.1f}"]), "|")
    for peer in filter(ratios.get, beside):
        speed, by_medians, _ = map(statistics.geometric_mean, zip(*ratios[peer].values(), strict=True))
        rows = f"{len(ratios[peer])} of {len(results)} rows"
        print(f"Geometric mean over {peer}, in {rows}: {speed:.2f}, and by medians {by_medians:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases.CASES, default=["1b", "3b", "8b-lora"])
    mixes = ", ".join([*cases.MIXES, cases.REASONING])
    parser.add_argument("--data", nargs="+", default=list(cases.MIXES), help=f"{mixes}, or files of pairs")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model, for the files")
    peers = [*list(TRAINERS)[1:], *UNSLOTH]
    parser.add_argument("--beside", nargs="+", choices=peers, default=[BEST])
    parser.add_argument("--unsloth", type=Path, help="a folder with Unsloth and TRL 0.28, from pip install --target")
    parser.add_argument("--layer-memory-gib", type=float, help="ours; if unset, layers keep all that fits")
    parser.add_argument("--pairs", type=int, default=cases.PAIRS, help="of a step")
    parser.add_argument("--batch-size", type=int, help="the recipe's; if unset, a whole step")
    parser.add_argument("--liger", action=argparse.BooleanOptionalAction, help="for TRL; if unset, as the case says")
    arguments = parser.parse_args()
    if arguments.pairs % (batch_size := arguments.batch_size or arguments.pairs):
        parser.error("--batch-size must divide --pairs")
    changes = {"layer_memory_gib": arguments.layer_memory_gib, "pairs": arguments.pairs, "batch_size": batch_size}
    changes["max_length"] = 8192 if cases.REASONING in arguments.data else cases.MAX_LENGTH
    if arguments.liger is not None:
        changes["with_liger"] = arguments.liger
    if not arguments.unsloth and set(UNSLOTH) & set(arguments.beside):
        parser.error("Unsloth needs an older TRL than the others; give the folder of both as --unsloth")
    pairs = {Path(data).stem: cases.draw_pairs(data, arguments.tokenizer, arguments.pairs) for data in arguments.data}
    results: Results = {(case, data): {} for case in arguments.cases for data in pairs}
    failed = []
    for case in arguments.cases:
        settings = cases.CASES[case]._replace(**changes)
        with tempfile.TemporaryDirectory() as scratch:  # the disk holds one model at a time
            for trainer in (OURS, *arguments.beside):
                try:
                    measured = measure_apart(trainer, arguments.unsloth, settings, pairs, Path(scratch))
                except Exception:  # such as a lack of memory, which should not cost the other rows
                    traceback.print_exc()
                    failed.append(f"{trainer} on {case}")
                    continue
                for data, result in measured.items():
                    results[case, data][trainer] = result
                    print(f"{case}, {data}, {trainer}: {result}", file=sys.stderr)
    report(results, arguments.beside)
    if failed:
        sys.exit(f"These failed, with the errors above: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
