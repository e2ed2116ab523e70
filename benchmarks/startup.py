"""The seconds from the call of `train` to the end of the first step, and where they go. Each run has its own process.

python -m benchmarks.startup 3b --backends single fsdp2 zero3
"""

import argparse
import cProfile
import multiprocessing
import pkgutil
import pstats
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import dist_pref
from benchmarks import step_cases as cases
from benchmarks.common import DEVICE, Finished, describe_machine, save_random_model, word_tokenizer
from dist_pref.training.loop import Hook, RunState

# The function of dist_pref that each stage is. A stage's time leaves out that of the stages within it.
STAGES = {
    "Backend": "training.setup.start._start",
    "Data": "training.train._read_data",
    "Loading": "models.prepare.load_base_model",
    "Fingerprint": "models.load._fingerprint",
    "Probes": "models.prepare._examine",
    "Layers' checks": "models.prepare.plan_layers",
    "Kernels' trials": "models.prepare.plan_kernels",
    "Wrapping": "models.prepare._wrap",
    "Checksums": "backends.read_back._checksum",
    "First step": "training.loop.Loop.run",
}


class StopAfterFirstStep(Hook):
    def before_step(self, state: RunState, step: int) -> None:
        if step > 1:
            raise Finished


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = Counter()
        self.last_end = 0.0

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            began = self._uncounted_seconds()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds[stage] += self._uncounted_seconds() - began
                self.last_end = time.perf_counter()

        return run

    def _uncounted_seconds(self) -> float:
        """A clock that does not count the time of the stages that have ended."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - sum(self.seconds.values())


def measure(model: Path, data: Path, case: cases.Case, backend: str, *, profiles: bool) -> dict[str, float]:
    """Returns the seconds of each stage."""
    watch, profile = Stopwatch(), cProfile.Profile()
    with ExitStack() as stack:
        for stage, name in STAGES.items():
            function = pkgutil.resolve_name(f"dist_pref.{name}")
            stack.enter_context(mock.patch(f"dist_pref.{name}", watch.timed(stage, function)))
        config = dist_pref.Config(
            model_name_or_path=str(model), dataset_name=str(data), backend=backend, use_cpu=DEVICE == "cpu",
            output_dir=stack.enter_context(tempfile.TemporaryDirectory()), dtype=case.dtype, bf16=True,
            per_device_train_batch_size=cases.PAIRS, max_length=cases.MAX_LENGTH, max_steps=3, save_strategy="no",
            disable_tqdm=True, **{"use_peft": True, "lora_target_modules": "all-linear"} if case.lora else {},
        )  # fmt: skip
        if profiles:
            stack.enter_context(profile)
        began = time.perf_counter()
        with suppress(Finished):
            dist_pref.train(config, [StopAfterFirstStep()])
        watch.seconds["Other"] = watch.last_end - began - sum(watch.seconds.values())
    if profiles:
        pstats.Stats(profile).sort_stats("cumulative").print_stats(70)
    return watch.seconds


def measure_in_new_process(*arguments: Any, profiles: bool = False) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments, profiles=profiles).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases.CASES)
    parser.add_argument("--backends", nargs="+", default=["single", "fsdp2", "zero3"])
    parser.add_argument("--profile", action="store_true", help="also print cProfile's report, which slows the runs")
    arguments = parser.parse_args()
    case, stages = cases.CASES[arguments.case], [*STAGES, "Other"]
    with tempfile.TemporaryDirectory() as scratch:
        model, data = Path(scratch, "model"), Path(scratch, "pairs.jsonl")
        cases.write_pairs(cases.draw_pairs("chat", tokenizer=""), data)
        save_random_model(case.shape, word_tokenizer(), model)
        torch.cuda.empty_cache()
        measure_in_new_process(model, data, case, "single")  # fills Triton's cache of compiled kernels
        print(f"{describe_machine()}\n| Run | Total | {' | '.join(stages)} |")
        for backend in arguments.backends:
            seconds = measure_in_new_process(model, data, case, backend, profiles=arguments.profile)
            cells = (f"{each:.1f}" for each in (sum(seconds.values()), *(seconds[stage] for stage in stages)))
            print(f"| {arguments.case}, {backend} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
