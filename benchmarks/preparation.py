"""Time and peak memory of tokenising, as the rows, a row's turns and a row's size grow. It needs no GPU.

python -m benchmarks.preparation --pairs 100000 1000000
python -m benchmarks.preparation --turns 200 2000 --characters 6000000 60000000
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
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from dist_pref import Config
from dist_pref.training.setup.data import train_sources
from dist_pref.training.setup.inputs import Inputs

WORDS = {"prompt": 20, "chosen": 30, "rejected": 30}
RANDOM = random.Random(0)
VOCABULARY = ["".join(RANDOM.choices(string.ascii_lowercase, k=RANDOM.randint(2, 5))) for _ in range(5000)]


def words(count: int) -> str:
    return " ".join(RANDOM.choices(VOCABULARY, k=count))


def write_pairs(file: Path, pairs: int) -> None:
    """One JSON array, which is the hardest kind of file to read in parts."""
    with file.open("w") as stream:
        for number in range(pairs):
            row = {column: " " + words(count) for column, count in WORDS.items()}
            stream.write(("," if number else "[") + json.dumps(row))
        stream.write("]")


def write_turns(file: Path, replies: int, with_tools: bool) -> None:
    """One pair, whose chosen answer has that many short replies."""
    turns = []
    for number in range(replies - 1):
        if with_tools:
            call = {"id": f"call{number:05}", "function": {"name": "look", "arguments": {"for": words(5)}}}
            turns.append({"role": "assistant", "content": words(10), "tool_calls": [call]})
            turns.append({"role": "tool", "content": words(15), "tool_call_id": call["id"]})
        else:
            turns += [{"role": role, "content": words(15)} for role in ("assistant", "user")]
    prompt, last = ([{"role": role, "content": words(15)}] for role in ("user", "assistant"))
    file.write_text(json.dumps({"prompt": prompt, "chosen": turns + last, "rejected": "No."}))


def write_characters(file: Path, characters: int) -> None:
    block = words(25_000)[:100_000]
    file.write_text(json.dumps({"question": "Go on.", "chosen": block * (characters // len(block)), "rejected": "No."}))


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def cpu_seconds() -> float:
    """With those of the helpers that have ended."""
    return sum(os.times()[:4])


def prepare(file: Path, **keys: Any) -> dict[str, float]:
    inputs = Inputs.resolve(Config(dataset_name=str(file), **keys))
    began, cpu_began = time.perf_counter(), cpu_seconds()
    data = inputs.prepare(train_sources(inputs.config))
    times = {"Wall, s": time.perf_counter() - began, "CPU, s": cpu_seconds() - cpu_began}
    return {"Tokens a pair": data.lengths.tokens.sum() / len(data), **times, "Peak, MiB": peak_mib()}


def against_template(file: Path, **keys: Any) -> dict[str, float]:
    """The CPU time of one row, and of one `apply_chat_template` that tokenises it. Each is the least of five."""
    inputs = Inputs.resolve(Config(dataset_name=str(file), max_length=None, **keys))
    (reader,) = inputs.readers(train_sources(inputs.config))
    ((place, row),) = reader.source
    ours, theirs = (
        1000 * min(timeit.repeat(action, timer=time.process_time, number=1, repeat=5))
        for action in (
            lambda: reader.read(place, row).tokens,
            lambda: inputs.tokenizer.apply_chat_template(row["prompt"] + row["chosen"]),
        )
    )
    return {"CPU, ms": ours, "apply_chat_template, ms": theirs, "Ratio": ours / theirs, "Peak, MiB": peak_mib()}


def table(
    title: str, sizes: list[int], write: Callable[[Path, int], None], *measures: Callable[[Path], dict[str, float]]
) -> None:
    """Each measure gets a new process. A second one finds what the first has cached."""
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(HF_DATASETS_CACHE=folder, HF_DATASETS_DISABLE_PROGRESS_BARS="1")
            write(file := Path(folder, "rows.json"), size)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
                first, *later = (fresh.submit(measure, file).result() for measure in measures)
            figures = {"File, MiB": file.stat().st_size / 2**20} | first
            for again in later:
                figures |= {"From the cache, s": again["Wall, s"], "Its peak, MiB": again["Peak, MiB"]}
        if size == sizes[0]:
            print(f"\n| {title} | {' | '.join(figures)} |")
        print(f"| {size:,} | {' | '.join(f'{figure:.1f}' for figure in figures.values())} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--template", help="a Jinja file, in place of the model's template")
    parser.add_argument("--tools", action="store_true", help="the turns are tool calls and their results")
    for name in ("--pairs", "--turns", "--characters"):
        parser.add_argument(name, type=int, nargs="+", default=[])
    arguments = parser.parse_args()
    if not (arguments.pairs or arguments.turns or arguments.characters):
        arguments.pairs = [100_000, 1_000_000]
    keys = {"model_name_or_path": arguments.model, "chat_template_path": arguments.template}
    whole = partial(prepare, **keys)
    table("Pairs", arguments.pairs, write_pairs, whole, whole)
    turns = partial(write_turns, with_tools=arguments.tools)
    table("Scored turns", arguments.turns, turns, partial(against_template, **keys))
    table("Characters", arguments.characters, write_characters, whole)


if __name__ == "__main__":
    main()
