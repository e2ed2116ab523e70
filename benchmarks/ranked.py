"""Ranked lists beside their pairs: the same prompts and answers, and the same update at every step.

python -m benchmarks.ranked --case 3b
"""

import argparse
import gc
import itertools
import json
import math
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks import step_cases as cases
from benchmarks.common import WORDS, describe_machine, save_random_model, word_tokenizer
from benchmarks.step_trainers import run_dist_pref

_ANSWERS, _WARM_UP, _TIMED = 4, 2, 5


def draw_lists(mix: str) -> list[list[list[int]]]:
    """Each is a prompt and its answers, best first."""
    rng, (prompts, answers) = np.random.default_rng(0), cases.MIXES[mix]
    return [
        [
            rng.integers(3, WORDS, int(np.clip(rng.lognormal(np.log(median), sigma), 4, 1000))).tolist()
            for median, sigma in [prompts, *[answers] * _ANSWERS]
        ]
        for _ in range(cases.PAIRS * (_WARM_UP + _TIMED))
    ]


def measure(model: Path, case: cases.Case, rows: list[dict], micro_batches: int) -> tuple[float, float]:
    """Seconds a step, and peak GiB."""
    gc.collect()
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "rows.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        stamps = run_dist_pref(model, data, case, folder, gradient_accumulation_steps=micro_batches)
    return stamps[-1].seconds_since(stamps[_WARM_UP - 1]) / _TIMED, max(stamp.peak_gib for stamp in stamps[_WARM_UP:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=cases.CASES, default="3b")
    parser.add_argument("--data", nargs="+", choices=cases.MIXES, default=list(cases.MIXES))
    parser.add_argument("--layer-memory-gib", type=float, help="if unset, layers keep all that fits")
    arguments = parser.parse_args()
    case = cases.CASES[arguments.case]._replace(layer_memory_gib=arguments.layer_memory_gib)
    print(describe_machine())
    print("| Data | Lists, ms | Pairs, ms | Speed | Fewer tokens | Lists, peak GiB | Pairs, peak GiB |")
    with tempfile.TemporaryDirectory() as scratch:
        save_random_model(case.shape, word_tokenizer(), model := Path(scratch))
        for mix in arguments.data:
            lists = draw_lists(mix)
            pairs = [[prompt, *two] for prompt, *answers in lists for two in itertools.combinations(answers, 2)]
            rows = [{"prompt_ids": prompt, "completions_ids": answers} for prompt, *answers in lists]
            seconds, peak = measure(model, case, rows, 1)
            rows = [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), pair, strict=True)) for pair in pairs]
            as_pairs, pairs_peak = measure(model, case, rows, math.comb(_ANSWERS, 2))
            timed = [each[len(each) * _WARM_UP // (_WARM_UP + _TIMED) :] for each in (pairs, lists)]
            more, fewer = (sum(len(part) for row in each for part in row) for each in timed)
            print(
                f"| {mix} | {1000 * seconds:.0f} | {1000 * as_pairs:.0f} | {as_pairs / seconds:.2f} "
                f"| {more / fewer:.2f} | {peak:.1f} | {pairs_peak:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
